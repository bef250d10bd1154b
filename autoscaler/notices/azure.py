"""Reads Azure's scheduled events. They are never acknowledged: that would start them early, for neighbours too."""

import json
import re
import time
from email.utils import parsedate_to_datetime

from autoscaler.notices.endpoint import MetadataClient
from autoscaler.notices.notice import Notice

_HEADERS = {"Metadata": "true"}


class Azure:
    name = "Azure"

    def __init__(self, url: str) -> None:
        self.url = url

    def look(self) -> Notice:
        client = MetadataClient(self.url)
        events = json.loads(client.ask("/metadata/scheduledevents?api-version=2020-07-01", _HEADERS))["Events"]
        endings = [event for event in events if event["EventType"] in ("Preempt", "Terminate")]
        if not endings:
            return Notice()
        # Neighbours' events are listed too. The name is not kept, so that one wrong answer costs one look.
        vm = client.ask("/metadata/instance/compute/name?api-version=2021-02-01&format=text", _HEADERS)
        if not re.fullmatch(r"[\w.-]+", vm):
            raise ValueError("the answer is no VM name")
        starts = [event["NotBefore"] for event in endings if vm.lower() in map(str.lower, event["Resources"])]
        # An event that has started has no time.
        deadlines = [parsedate_to_datetime(start).timestamp() if start else time.time() for start in starts]
        return Notice(min(deadlines), self.name) if deadlines else Notice()
