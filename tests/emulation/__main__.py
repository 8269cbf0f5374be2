"""`python -m tests.emulation ARGS` is `feedline ARGS` on an emulated GPU."""

from feedline_server.cli import main
from tests.emulation import emulated_gpu

with emulated_gpu():
    main()
