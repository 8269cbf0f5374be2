"""The environment of the trainers that tests launch."""

import os
import subprocess
import sys
import tempfile

from tests.support import ROOT

# PyTorch's TCP store listens on every interface, so the ranks meet in files.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}


def trainer_environment():
    return os.environ | LOOPBACK_ONLY | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


def torchrun(ranks, script, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        return subprocess.check_output(
            [*command, *meeting, ROOT / script, *map(str, arguments)], text=True, env=trainer_environment()
        )
