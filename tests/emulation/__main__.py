"""`python -m tests.emulation COMMAND...` runs a command, and all that it starts, on the emulated GPU."""

import os
import sys

from tests.emulation import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
