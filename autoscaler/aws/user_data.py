"""Gives a worker a timer that ends it once its head has gone, since only the head terminates instances."""

from __future__ import annotations

import email
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from typing import Any

_CHECK_EVERY, _CHECKS = 30, 30  # Together, 15 minutes.
# cloud-init runs a boot hook early in every boot, so it also covers a node whose set-up the head never began.
_HOOK = """\
#cloud-boothook
#!/bin/bash
(
  missed=0
  while ((missed < {checks})); do
    sleep {every} &
    if timeout 10 bash -c ': </dev/tcp/{host}/{port}'; then missed=0; else missed=$((missed + 1)); fi
    wait
  done
  shutdown -h now
) </dev/null >/dev/null 2>&1 &
"""


def with_timer(launch: dict[str, Any], gcs_address: str) -> dict[str, Any]:
    """Takes and returns arguments for RunInstances. A launch template may hold user data that this would replace."""
    if "LaunchTemplate" in launch:
        return launch
    host, _, port = gcs_address.rpartition(":")
    hook = _HOOK.format(checks=_CHECKS, every=_CHECK_EVERY, host=host.strip("[]"), port=int(port))
    whole = MIMEMultipart()
    whole.attach(MIMEText(hook, "cloud-boothook"))
    if own := launch.get("UserData"):
        parsed = email.message_from_string(own)
        whole.attach(
            parsed if parsed.is_multipart() else MIMEText(own)
        )  # cloud-init tells plain text by its first line.
    return launch | {"UserData": whole.as_string(), "InstanceInitiatedShutdownBehavior": "terminate"}
