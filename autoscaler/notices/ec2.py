"""Reads EC2's spot interruption notices and rebalance recommendations, over IMDSv2."""

import json
from datetime import datetime

from autoscaler.notices.endpoint import MetadataClient, MetadataRefused
from autoscaler.notices.notice import Notice


class Ec2:
    name = "EC2"

    def __init__(self, url: str) -> None:
        self.url = url
        self._token: str | None = None

    def look(self) -> Notice:
        client = MetadataClient(self.url)
        if (answer := self._item(client, "spot/instance-action")) is not None:
            notice = json.loads(answer)
            if notice["action"] not in ("terminate", "stop", "hibernate"):
                raise ValueError("unknown instance action")
            return Notice(_seconds(notice["time"]), self.name)
        if (answer := self._item(client, "events/recommendations/rebalance")) is not None:
            _seconds(json.loads(answer)["noticeTime"])  # Parsed only to tell it from junk.
            return Notice(source=self.name, rebalance=True)
        return Notice()

    def _item(self, client: MetadataClient, name: str) -> str | None:
        # The token is kept only if it works, so that junk given as a token cannot blind us for good.
        kept, self._token = self._token, None
        token = kept or client.ask("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}, "PUT")
        try:
            answer = client.ask(f"/latest/meta-data/{name}", {"X-aws-ec2-metadata-token": token})
        except MetadataRefused as refusal:
            if refusal.status == 401 and kept:
                return self._item(client, name)
            if refusal.status != 404:
                raise
            answer = None
        self._token = token
        return answer


def _seconds(stamp: str) -> float:
    return datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()
