"""Reads Compute Engine's preemption flag."""

import time

from autoscaler.notices.endpoint import MetadataClient
from autoscaler.notices.notice import Notice

_GRACE = 30.0  # The flag names no deadline. This is the most that a VM gets by default.


class Gcp:
    name = "GCP"

    def __init__(self, url: str) -> None:
        self.url = url

    def look(self) -> Notice:
        answer = MetadataClient(self.url).ask("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if answer not in ("TRUE", "FALSE"):
            raise ValueError("the answer is neither TRUE nor FALSE")
        return Notice(time.time() + _GRACE, self.name) if answer == "TRUE" else Notice()
