"""Watches a job for its logs, metrics, status and cost. Nothing here may stop or slow training."""
