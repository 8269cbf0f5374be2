import subprocess
import sys

from tests.harness.processes import has_ended
from tests.harness.service import eventually

# In a process of its own, since one with threads cannot fork.
PROGRAM = """
import os, signal, time
from feedline_server.worker.isolation.fork_server import ForkServer

def main(worker):
    status = worker.recv()
    time.sleep(1000) if status is None else os._exit(status)

server = ForkServer(main)
hung, quick, left = children = [server.start() for _ in range(3)]
for child, status in zip(children, (None, 7, None)):
    child.connection.send(status)
assert quick.wait() == 7
hung.kill()
assert hung.wait() == -signal.SIGKILL
os.kill(left.pid, 0)
print(left.pid, flush=True)
os._exit(0)
"""


def test_children_run_side_by_side_can_be_killed_and_end_with_the_worker():
    left = int(subprocess.run([sys.executable, "-c", PROGRAM], check=True, stdout=subprocess.PIPE, timeout=120).stdout)
    eventually(lambda: has_ended(left))
