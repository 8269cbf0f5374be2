import re

import pytest

from tests.server.ops.decoders.jpeg.fuzz import sanitized

pytestmark = pytest.mark.slow

# The fuzzer with a bound taken out of the kernels.
UNBOUNDED = """
from feedline_server.graph.kernel import Kernel
from tests.server.ops.decoders.jpeg import fuzz
source = Kernel.source
Kernel.source = lambda kernel: source(kernel).replace({!r}, "true")
fuzz.main()
"""


def test_mutated_files_give_the_librarys_pixels_or_a_verdict():
    result = sanitized("-m", "tests.server.ops.decoders.jpeg.fuzz", "--cases", "3000", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    counts = dict(re.findall(r"(.+): (\d+)", result.stdout))
    assert all(int(counts[outcome]) > 50 for outcome in ("decoded", "damaged", "doubted", "left to the libraries"))


def test_the_fuzzer_notices_a_read_beyond_the_file():
    result = sanitized("-c", UNBOUNDED.format("offset + 16 <= image.size"), capture_output=True, text=True)
    assert result.returncode and "AddressSanitizer" in result.stderr
