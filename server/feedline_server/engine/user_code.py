"""Brings a graph's user code into this process, and finds the types of its outputs.

An operator tells them, and a function may declare them. Any other function is tried on real samples. For a service that
happens once, where the data set is listed, and the answers go into the snapshot: so all workers agree, and the control
plane has them without importing anything. In-process they come from the calls for the first batch, since an extra call
would change what a function with state gives.
"""

import io
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline._core.schema import check_value
from feedline.errors import ArgumentError, StateError
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.core import Engine
from feedline_server.engine.type_probe import try_on_batch, try_on_dataset
from feedline_server.graph.context import Task
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Spec
from feedline_server.graph.trials import TypedByTrial
from feedline_server.ops.user.python_call import PythonCall
from feedline_server.user_code.packages import Packages
from feedline_server.user_code.pool.pool import Pool

# In the snapshot's zip archive: {the first output of a node: [[dtype, shape, layout] for each of its outputs]}.
_TYPES = "user_code.json"
# And {a file of the code: its SHA-256}. A snapshot of format 1 may lack it.
_FILES = "code_files.json"

_Results = tuple[Spec, ...]


def load_code(graph: CheckedGraph, packages: Packages, pool: Pool | None = None) -> None:
    """Import what `pool` does not run."""
    for op in graph.user_code:
        op.package = packages.package_of(op.module)
        if pool and isinstance(op, PythonCall) and op.node.outputs[0] in pool:
            op.pool = pool
            continue
        with blaming(op.node.label):
            op.take(packages.find(op.path, op.node.outputs[0]))


def pool_setup(
    calls: Sequence[PythonCall], allowed: Sequence[str], files: Mapping[str, str], folder: str | None
) -> dict[str, Any]:
    """For a Pool. Calls without a bundle are imported from the `allowed` packages, which must have these `files`.

    Uploaded code works in the folder that it was sent from, or in `folder` if there is no such folder here.
    """
    nodes, has_uploads = {}, any(op.code for op in calls)
    for op in calls:
        kind, settings = op.call()
        node = {"kind": kind.__name__, "label": op.node.label, "settings": settings}
        nodes[op.node.outputs[0]] = node | {"bundle": op.bundle and op.bundle.fileno()}
    return {"nodes": nodes, "allowed": allowed, "files": files, "folder": folder if has_uploads else None}


def declare_types(graph: CheckedGraph) -> None:
    """After `load_code`, type all that needs no call of a function."""
    _type_each(graph, {}, lambda op: None)


def learn_types(graph: CheckedGraph, engine: Engine) -> None:
    """After `load_code` and with its data set attached, type all that does not depend on an external source."""
    _type_each(graph, {}, lambda op: try_on_dataset(graph, op, engine))


def learn_source_types(graph: CheckedGraph, engine: Engine) -> None:
    """Type the Python data sets in a mix. The first batch may have none of their rows."""
    sources = set[object](graph.readers if graph.mix else ())
    _type_each(graph, {}, lambda op: try_on_dataset(graph, op, engine) if op in sources else None)


def recall_types(graph: CheckedGraph, stored: bytes) -> None:
    """Take the types from `dump_types`. It needs no code, but where the code is loaded it must agree."""
    if not graph.typed_by_trial:
        return
    try:
        found = {value: tuple(_spec_from(*item) for item in items) for value, items in json.loads(stored).items()}
        for op in graph.typed_by_trial:
            if results := found.get(op.node.outputs[0]):
                op.results = tuple(spec for spec, _ in zip(results, op.node.outputs, strict=True))
    except (AttributeError, TypeError, ValueError) as error:
        raise StateError(f"the data set snapshot is damaged ({error}). Register the pipeline again.") from None
    graph.specs = graph.infer({})


def restore_code(graph: CheckedGraph, packages: Packages, snapshot: bytes, pool: Pool | None) -> None:
    """What a worker does for a registered version, once its data set is attached. `pool` runs all its Python calls."""

    def missing(op: TypedByTrial) -> _Results:
        raise StateError(f"{op.node.label}: the snapshot lacks its types. Register the pipeline again.")

    paths = [op.path for op in graph.user_code if not isinstance(op, PythonCall)]
    with packages.importing(paths, code_in(snapshot) if paths else {}):
        load_code(graph, packages, pool)
    recall_types(graph, types_in(snapshot))
    _type_each(graph, {}, missing)


def typed_for(graph: CheckedGraph, engine: Engine, fed: Mapping[str, Spec], task: Task) -> CheckedGraph:
    """The graph for batches that are fed as `task` is. `graph` stays as it is, for batches of other types."""
    if any(op.results is None for op in graph.typed_by_trial):
        graph = graph.with_own_user_code()
        _type_each(graph, fed, lambda op: try_on_batch(graph, op, engine, fed, task))
    return graph


def dump_types(graph: CheckedGraph) -> bytes:
    typed = {op.node.outputs[0]: op.results for op in graph.typed_by_trial if op.results}
    return json.dumps({key: [[s.dtype.name, s.shape, s.layout] for s in own] for key, own in typed.items()}).encode()


def with_code(snapshot: bytes, types: bytes, files: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO(snapshot)
    with zipfile.ZipFile(buffer, "a") as archive:
        for member, text in ((_TYPES, types), (_FILES, json.dumps(files).encode())):
            archive.writestr(zipfile.ZipInfo(member), text)  # without a date, so that equal snapshots have equal bytes
    return buffer.getvalue()


def types_in(snapshot: bytes) -> bytes:
    return _member(snapshot, _TYPES)


def code_in(snapshot: bytes) -> dict[str, str]:
    return json.loads(_member(snapshot, _FILES))


def _member(snapshot: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(snapshot)) as archive:
        return archive.read(name) if name in archive.namelist() else b"{}"


def _spec_from(dtype: str, shape: list[int | None], layout: str) -> Spec:
    extents = tuple(None if extent is None else check_value("shape", extent, "int", minimum=0) for extent in shape)
    return Spec(np.dtype(check_value("dtype", dtype, "dtype")), extents, check_value("layout", layout, "str"))


def _type_each(
    graph: CheckedGraph, fed: Mapping[str, Spec], try_out: Callable[[TypedByTrial], _Results | None]
) -> None:
    specs = graph.infer(fed) if fed else graph.specs
    for op in graph.typed_by_trial:
        if not all(value in specs for value in op.node.reads):
            continue
        with blaming(op.node.label):
            results = op.declared_results([specs[value] for value in op.node.inputs])
            if op.results not in (None, results):
                raise ArgumentError(
                    f"{op.path} describes another output here than where the pipeline was registered. Give every "
                    "worker the same release of its package, and register again."
                )
        if op.results is None:
            op.results = results or try_out(op)
            specs = graph.infer(fed)
            if not fed:
                graph.specs = specs
