import re
import subprocess
import sys

import pytest

from tests.harness.service import Service
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_a_model_learns_motion_from_the_order_of_frames(tmp_path):
    from examples import action_recognition

    action_recognition.generate(tmp_path / "actions", frames=25)
    with Service(tmp_path) as service:
        service.add_worker()
        options = ["actions", f"--control={service.url}", "--epochs=6", "--frames=4"]
        printed = subprocess.check_output(
            [sys.executable, ROOT / "examples/action_recognition.py", *options], text=True
        )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 6 and losses[-1] < losses[0] / 2
    right, in_reverse = map(int, re.findall(r"(\d+)%", printed))
    assert right >= 80 and in_reverse <= 20
