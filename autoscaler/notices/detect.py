"""Finds out which cloud this is without using the network, since elsewhere anything might answer as the cloud."""

from collections.abc import Callable, Mapping
from pathlib import Path

from autoscaler.notices.azure import Azure
from autoscaler.notices.ec2 import Ec2
from autoscaler.notices.gcp import Gcp
from autoscaler.notices.notice import NoticeSource
from autoscaler.notices.notice_file import NoticeFile

_DMI = Path("/sys/class/dmi/id")
_LINK_LOCAL = "http://169.254.169.254"  # GCP answers here too, which spares a DNS lookup that could hang.
_AZURE_TAG = "7783-7084-3265-9085-8269-3286-77"  # The vendor's name would match any Hyper-V guest.
_VARIABLES = {
    "EC2": "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "GCP": "GCE_METADATA_HOST",
    "Azure": "ELASTIC_TRAIN_AZURE_METADATA_ENDPOINT",
}
_SOURCES: dict[str, Callable[[str], NoticeSource]] = {"EC2": Ec2, "GCP": Gcp, "Azure": Azure}


def find_source(env: Mapping[str, str]) -> NoticeSource | None:
    if path := env.get("ELASTIC_TRAIN_NOTICE_FILE"):
        return NoticeFile(Path(path))
    if found := find_endpoint(env, _DMI):
        cloud, url = found
        return _SOURCES[cloud](url)
    return None


def find_endpoint(env: Mapping[str, str], dmi: Path) -> tuple[str, str] | None:
    """The cloud's name and its metadata URL, if this node is known to be on one."""
    for cloud, variable in _VARIABLES.items():
        if url := env.get(variable):
            return cloud, url
    if env.get("ELASTIC_TRAIN_DETECT_CLOUD") == "0":
        return None
    # Older, Xen instances name Amazon only in their BIOS version.
    if _read(dmi / "sys_vendor") == "Amazon EC2" or _read(dmi / "bios_version").endswith(".amazon"):
        return None if env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" else ("EC2", _LINK_LOCAL)
    if _read(dmi / "product_name") == "Google Compute Engine":
        return "GCP", _LINK_LOCAL
    if _read(dmi / "chassis_asset_tag") == _AZURE_TAG:
        return "Azure", _LINK_LOCAL
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
