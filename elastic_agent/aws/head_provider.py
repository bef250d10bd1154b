"""The name by which Ray's monitor loads our provider for EC2.

The monitor is a script beside Ray's own autoscaler.py, which hides the package of that name.
"""

import sys
from pathlib import Path

sys.path[:] = [folder for folder in sys.path if not Path(folder, "autoscaler.py").exists()]

from autoscaler.aws.provider import Ec2Provider  # noqa: E402

__all__ = ["Ec2Provider"]
