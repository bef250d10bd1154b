#!/bin/bash
# Starts Ray inside a Slurm allocation and submits one job to it. See docs/reference/clusters.md.
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 examples/slurm.sbatch job.py [OPTIONS] [-- SCRIPT_ARGS]
#
#SBATCH --job-name=elastic-train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# A requeued job keeps its id, and the same name resumes from the last checkpoint.
name=${ELASTIC_TRAIN_NAME:-slurm-$SLURM_JOB_ID}
dashboard=http://127.0.0.1:8265

# srun hands these to the other nodes. The token keeps the cluster's other users out.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # The job is over by the time that Ray is ended.
unset RAY_ADDRESS

# Ray is ended by process id. `ray stop` would end every Ray of this user's on the node.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
warned=
trap 'warned=yes' USR1

ray start --head --block --port=6379 --dashboard-host=127.0.0.1 --num-cpus="$SLURM_CPUS_ON_NODE" &
head=$!
until ray job list --address "$dashboard" >/dev/null 2>&1; do
    if ! kill -0 "$head" 2>/dev/null || ((SECONDS > 300)); then
        echo "Ray's head did not start on $SLURMD_NODENAME. Its output is above." >&2
        exit 1
    fi
    sleep 1
done

if ((others = SLURM_JOB_NUM_NODES - 1)); then
    # With these options, a node that fails takes no other with it.
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 --wait=0 \
        --cpu-bind=none bash -c 'exec ray start --block --address="$0:6379" --num-cpus="$SLURM_CPUS_ON_NODE"' "$(hostname)" &
fi

elastic-train submit --name "$name" --address "$dashboard" "$@" &
submit=$!
# Polled, since `wait` would miss a signal that had come just before it.
while kill -0 "$submit" 2>/dev/null; do
    # This fails while the job is still being submitted, and is then tried again.
    if [[ $warned ]] && elastic-train cancel "$name" --address "$dashboard"; then
        wait "$submit" || scontrol requeue "$SLURM_JOB_ID" # Unless it has succeeded meanwhile.
        exit
    fi
    sleep 1
done
wait "$submit"
