"""Python imports this at its start if its folder is on PYTHONPATH. The process then has the emulated GPU."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests.emulation import installed

emulation = installed()
emulation.__enter__()
