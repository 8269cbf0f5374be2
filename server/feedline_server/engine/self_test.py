"""Chooses between the GPU and the CPU. A GPU is used only once it has given the CPU's result for the recipe."""

import logging
import textwrap
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from feedline import DataNode, Pipeline, fn
from feedline._arrays.span import aligned_bytes
from feedline._core.order import Rows
from feedline.errors import DeviceError, FeedlineError
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.external_source import spec_of
from feedline_server.recipe import STD, augment, photo_files

log = logging.getLogger("feedline")

# Resizing may round the other way, by one level of 255, and float16 adds a little to that.
_ONE_LEVEL = 1.2 / min(STD)
# A compiler's log may have pages.
_MOST_REASON_CHARACTERS = 400

_passed: set[str] = set()  # UUIDs
_testing = threading.Lock()


def choose_gpu(device: str, ordinal: int) -> tuple[Gpu | None, str]:
    """The GPU for "auto", "cpu" or "gpu", or None for the CPU; and the reason."""
    if device == "cpu":
        return None, "the CPU, as asked"
    gpu = None
    try:
        require_sound(gpu := Gpu(ordinal))
    except DeviceError as error:
        if device == "gpu":
            raise DeviceError(f"a GPU was asked for, but none can be used: {error}") from None
        if gpu:
            log.warning("the CPU is used, because %s", error)
        return None, f"the CPU, because no GPU can be used: {error}"
    return gpu, f"GPU {ordinal} ({gpu.name}), {'as asked' if device == 'gpu' else 'because it is there'}"


def require_sound(gpu: Gpu) -> None:
    """Raise DeviceError unless the GPU passes its self-test, or has done so in this process."""
    with _testing:
        if gpu.driver.uuid in _passed:
            return
        log.info("testing GPU %d (%s), which on a new installation includes compiling", gpu.ordinal, gpu.name)
        try:
            compare_with_cpu(gpu, _recipe, [np.fromfile(file, np.uint8) for file in photo_files()], "")
        except FeedlineError as error:
            reason = textwrap.shorten(str(error), _MOST_REASON_CHARACTERS).rstrip(".")
            raise DeviceError(
                f"GPU {gpu.ordinal} ({gpu.name}) failed its self-test: {reason}. `feedline doctor` shows more."
            ) from None
        _passed.add(gpu.driver.uuid)


def _recipe(files: DataNode) -> list[tuple[DataNode, float]]:
    crops, images = augment(files)
    return [(crops, 0), (images, _ONE_LEVEL)]


def compare_with_cpu(
    gpu: Gpu, graph: Callable[[DataNode], list[tuple[DataNode, float]]], samples: Sequence[np.ndarray], layout: str
) -> float:
    """The largest difference in what `graph` makes of a batch. It gives each output with its tolerance."""
    outputs, tolerances = zip(*graph(fn.external_source(name="samples", layout=layout)), strict=True)
    pipeline = Pipeline(len(samples), seed=7)
    pipeline.set_outputs(*outputs)
    checked, batch = CheckedGraph(pipeline.to_dict()), Ragged.from_samples(samples, layout)
    results = zip(_outputs(gpu, checked, batch), _outputs(None, checked, batch), strict=True)
    differences = [float(np.abs(on_gpu - on_cpu).max()) for on_gpu, on_cpu in results]
    for value, difference, tolerance in zip(checked.document.outputs, differences, tolerances, strict=True):
        if not difference <= tolerance:
            (name,) = [node.op for node in checked.document.nodes if value in node.outputs]
            raise DeviceError(f"'{name}' differs from the CPU's by {difference:.3g}, and may by {tolerance:.3g}.")
    return max(differences)


def _outputs(gpu: Gpu | None, graph: CheckedGraph, samples: Ragged) -> list[np.ndarray]:
    (source,), engine = graph.external_sources, Engine(gpu, threads=1)
    program = Program(graph, gpu is not None, {source: spec_of(samples)})
    task = replace(task_for([Rows(graph.document.seed, 0, 0, len(samples))]), fed={source: samples})
    with program.naming_samples(task):
        batch = engine.prepare(program, task)
        engine.start(batch, memory := aligned_bytes(batch.nbytes)).wait()
    return [value.on_host(memory[offset:]).data.astype(np.float64) for _, value, offset in batch.places]
