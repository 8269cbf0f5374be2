import re
import subprocess
import sys

from tests.support import ROOT


def test_the_pytorch_example_learns(service):
    command = [sys.executable, ROOT / "examples/train_pytorch.py", "train", "--control", service.url, "--epochs", "15"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", subprocess.check_output(command, text=True))]
    assert len(losses) == 15 and losses[-1] < losses[0] / 2
