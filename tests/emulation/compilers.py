"""Compiles a kernel for a real GPU with NVRTC, and for the host with g++."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

from cuda.bindings import nvrtc

from tests.emulation import runtime
from tests.gxx import precompiled, shared_library

HEADER = Path(__file__).with_name("cuda.hpp")
# What CuPy 14 adds to a RawKernel's options, besides the architecture and its folders of headers.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
GXX = (
    "-g1",
    "-fno-plt",
    "-fvisibility-inlines-hidden",
    "-ffp-contract=off",
    "-fno-gnu-unique",
    "-fcf-protection=none",
    "-fno-strict-aliasing",
)
# These make the kernel call runtime/accesses.cpp.
CHECKED = (
    "-fsanitize=thread,alignment",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
)
UNCHECKED = ("-fsanitize=alignment",)
# The C++ library is most of a link's time, and no kernel uses it.
LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")


class KernelFaultError(RuntimeError):
    pass


def compile_for_gpu(source, options, architecture="sm_90"):
    """Return the machine code, or PTX for an architecture such as compute_90. This needs no GPU."""

    def fetched(part):
        contents = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, contents)
        return contents

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        flags = [flag.encode() for flag in (*options, *CUPY_OPTIONS, f"-arch={architecture}")]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC: {fetched('ProgramLog').decode().rstrip(chr(0))}")
        return fetched("CUBIN" if architecture.startswith("sm") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class HostKernel:
    """`options` are for NVRTC, which must accept the kernel too. `flags` and `link` are for g++."""

    def __init__(self, source, name, options, architecture="sm_90", flags=CHECKED, link=LIBRARIES):
        # NVRTC's options are in the text so that they count in the cache's key.
        text = f"// {options} {CUPY_OPTIONS} {architecture}\n{HEADER.read_text()}{source}\nEMULATION_EXPORT({name})"
        self._name, self._text = name, re.sub(r"^#line .*", "", text, flags=re.M)
        flags = (*GXX, *flags)
        flags += precompiled("#include <math.h>\n", flags)  # parsing that takes longer than most kernels do
        self._path = shared_library(
            self._text, flags, (*link, runtime.path()), lambda: compile_for_gpu(source, options, architecture)
        )
        self._record = (ctypes.c_char_p * 2).in_dll(ctypes.CDLL(self._path), "emulated_kernel")

    def run(self, grid, threads, arguments, backwards=False):
        """`arguments` are NumPy scalars. Only one kernel may run at a time."""
        if bytes(argument.nbytes for argument in arguments) != self._record[1]:
            raise TypeError(f"the arguments do not fit the parameters of {self._name}")
        slots, (x, y) = b"".join(argument.tobytes().ljust(8, b"\0") for argument in arguments), (*grid, 1)[:2]
        fault = runtime.library().emulated_launch(ctypes.addressof(self._record), x, y, threads, slots, backwards)
        if fault.what:
            raise KernelFaultError(f"{fault.what.decode()} in {self._name}:\n{self._lines_at(fault.code)}")

    def _lines_at(self, code):
        """The line, and those that it was inlined into."""
        places = subprocess.check_output(["addr2line", "--inlines", "--exe", self._path, hex(code)], text=True)
        lines = self._text.splitlines()
        return "\n".join(lines[int(number) - 1] for number in re.findall(r":([1-9]\d*)", places))


compile_for_host = functools.cache(HostKernel)
