# A Ray cluster for elastic-train on Kubernetes. NOT RUN on any cluster: see docs/reference/clusters.md.
#
# <IMAGE>            Python 3.11 or newer, ray[default] 2.61, torch 2.11 or newer, wget for KubeRay's probes,
#                    and bash 5.1 or newer: an older one stays between Kubernetes and Ray, and keeps SIGTERM from it
# <BUCKET>           an S3 bucket for checkpoints and logs
# <SERVICE_ACCOUNT>  one whose role may read, write, list and delete in that bucket
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: elastic-train
spec:
  rayVersion: "2.61.0" # The image's.
  authOptions:
    mode: token # KubeRay keeps the token in a secret that is named after the cluster.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # The head never trains.
    template:
      spec:
        serviceAccountName: <SERVICE_ACCOUNT>
        # Add a nodeSelector for on-demand nodes: the job's driver runs here.
        containers:
          - name: head
            image: <IMAGE>
            env:
              - {name: ELASTIC_TRAIN_STORAGE, value: "s3://<BUCKET>/jobs"}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: spot-gpus
      replicas: 4
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: <SERVICE_ACCOUNT>
          terminationGracePeriodSeconds: 100 # Longer than the drain below.
          # Add a nodeSelector and tolerations for your spot nodes.
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: <IMAGE>
              env:
                # After SIGTERM, Ray drains the node for so many seconds. That is the job's notice.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}
                - {name: ELASTIC_TRAIN_DETECT_CLOUD, value: "0"}
              resources: # Ray takes the node's CPUs and GPUs from the limits.
                requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: 1}
                limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: 1}
