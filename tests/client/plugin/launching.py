"""The environment of the trainers that tests launch."""

import os
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT

# PyTorch's TCP store listens on every interface, so the ranks meet in files.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}
_SHOWN = 10_000  # characters, of which torchrun's own report takes about 3,000


def trainer_environment():
    return os.environ | LOOPBACK_ONLY | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


def torchrun(ranks, script, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        command += [*meeting, ROOT / script, *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, env=trainer_environment())
    print(ended.stderr, file=sys.stderr)
    if ended.returncode:  # each test of a fixture repeats its error, and only the first has its output
        pytest.fail(f"torchrun ended with status {ended.returncode}:\n{ended.stderr[-_SHOWN:]}", pytrace=False)
    return ended.stdout
