"""What limits a loader's rate, told from how busy each stage is."""

from collections.abc import Mapping

# Below this share of its time spent waiting for batches, a trainer has all the input that it can use.
_KEEPS_UP = 0.05
_BUSY = 0.5
# A stage with room for four batches is still the limit at this share, if the loader asks for only one at a time.
_IDLE = 0.2

# With the name of a function or of a data set's class, a stage.
PYTHON_STAGE = "python:"

ADVICE = {
    "trainer": "Input keeps up with the trainer. There is nothing to gain here.",
    "storage": "Reads wait for storage. Start the workers with --file-cache, raise prefetch_queue_depth to 4 for more "
    "reads at once, or move the data to a faster disk.",
    "host": "The worker's cores are busy copying files, parsing, planning and launching. Give it more cores, raise "
    "the batch size or prefetch_queue_depth, or add workers.",
    "gpu": "The worker's GPU is busy. Raise prefetch_queue_depth so that more batches overlap, make the pipeline "
    "cheaper, or add workers on other GPUs.",
    "cpu": "The worker's kernels use all its threads. Give it more cores, run it on a GPU, or add workers.",
    "network": "Batches are ready, and slow to reach the trainer. Run a worker on the trainer's host or GPU, or "
    "deliver a smaller type. If batches are small, raise the batch size or prefetch_queue_depth.",
}


def advice_for(stage: str) -> str | None:
    """None for what is no stage."""
    if not stage.startswith(PYTHON_STAGE):
        return ADVICE.get(stage)
    return (
        "Its Python keeps all of the pool's processes busy. Add workers or cores, raise --processes if it waits for "
        "storage, or leave decoding and augmentation to Feedline's operators."
    )


def find_limit(busy: Mapping[str, float]) -> str:
    """`busy` has each stage's share of its capacity, from 0 to 1."""
    if busy["trainer"] >= 1 - _KEEPS_UP:
        return "trainer"
    # Storage and the host's own work take turns on the same threads.
    host_stage = max("storage", "host", key=busy.__getitem__)
    loads = {stage: busy.get(stage, 0) for stage in ("gpu", "cpu", "network")}
    # And so do all functions, on the same processes.
    if python := [stage for stage in busy if stage.startswith(PYTHON_STAGE)]:
        loads[max(python, key=busy.__getitem__)] = sum(busy[stage] for stage in python)
    loads[host_stage] = busy["storage"] + busy["host"]
    busiest = max(loads, key=loads.__getitem__)
    if loads[busiest] < _BUSY <= busy["trainer"]:
        return "trainer"
    # With every stage idle, the trainer's waits are those for messages to the worker and back.
    return busiest if loads[busiest] >= _IDLE else "network"
