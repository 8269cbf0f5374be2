"""Which worker makes which of a loader's coming steps. It keeps nothing: the streams know what they were asked.

Each step goes to the worker that would finish it first, so a slow one gets few steps, and those far ahead.

A worker is always asked in the order of the steps. So the step that is due is the first on its stream, and can never
wait for a credit or a slot that later batches hold. To give a worker an earlier step, as when another is lost, its
later ones are withdrawn first.
"""

import time
from collections.abc import Callable, Mapping, Sequence

from feedline._core.order import Rows
from feedline._fetch.stream import WorkerStream
from feedline.v1 import worker_pb2 as wire


def assign(
    steps: Mapping[int, Rows], streams: Sequence[WorkerStream], suspicion: Callable[[Rows], wire.Suspicion]
) -> bool:
    """Ask for as many of `steps` as credits allow. False if others had to be withdrawn, and need a worker again."""
    now = time.monotonic()
    # Until one has been timed, each takes a single step.
    untimed = len(streams) > 1 and all(stream.latency.seconds is None for stream in streams)
    busy, each, room, last_step = {}, {}, {}, {}
    for stream in streams:
        wanted, forecast = stream.wanted, stream.latency.forecast(now, stream.pending)
        busy[stream], each[stream] = (float(len(wanted)), 1.0) if untimed else forecast
        room[stream] = int(not wanted) if untimed else stream.free_credits
        last_step[stream] = wanted[-1].step if wanted else -1
    for step, rows in steps.items():
        in_order = [stream for stream in streams if last_step[stream] < step]
        stream = min(in_order or streams, key=lambda stream: busy[stream] + each[stream])
        if not in_order:
            stream.withdraw()
            return False
        busy[stream] += each[stream]
        if room[stream]:
            stream.ask(step, rows, suspicion(rows))
            room[stream] -= 1
        if not any(room.values()):
            break
    return True
