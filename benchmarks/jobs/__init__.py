"""The training scripts that run on the nodes. The peers' scripts run in an environment without elastic-train."""
