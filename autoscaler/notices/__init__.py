"""Learns from the cloud that this node is about to be taken away."""

from autoscaler.notices.notice import Notice
from autoscaler.notices.watcher import NodeWatcher

__all__ = ["NodeWatcher", "Notice"]
