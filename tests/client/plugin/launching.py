"""The environment of the trainers that tests launch."""

import os
import sys

from tests.support import ROOT

# PyTorch's TCP store listens on every interface, so the ranks meet in files.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}


def trainer_environment():
    return os.environ | LOOPBACK_ONLY | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
