"""A worker whose listings meet a fault in any folder that is named for one."""

import os
import runpy
import signal
import threading
import time

_WORKER = os.getpid()


def _scandir(folder, real=os.scandir):
    match os.path.basename(str(folder)):
        case "hangs":  # as on a hard mount whose server is gone
            threading.Event().wait()
        case "crashes":
            os.abort()
        case "kills":
            os.kill(_WORKER, signal.SIGKILL)
            threading.Event().wait()
        case "crawls":
            return _Slowly(real(folder))
    return real(folder)


class _Slowly:
    def __init__(self, found):
        self._found = found

    def __enter__(self):
        for entry in self._found:
            time.sleep(0.1)
            yield entry

    def __exit__(self, *_):
        self._found.close()


if __name__ == "__main__":
    os.scandir = _scandir
    runpy.run_module("feedline_server", run_name="__main__")
