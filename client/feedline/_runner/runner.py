"""The Runner: a registered pipeline, called on the caller's own samples."""

import functools
import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline._arrays.batch import Batch
from feedline._arrays.frameworks import framework_for
from feedline._arrays.strings import as_strings, string_positions
from feedline._arrays.unpack import output_positions, spans_of
from feedline._core.deadline import Deadline
from feedline._core.error_codes import BrokenGpuError, BusyError
from feedline._core.schema import brief, check_value, refuse_unknown
from feedline._core.settings import check_seed
from feedline._core.sources import source_ends
from feedline._fetch.faults import Search, is_of_the_worker
from feedline._graph.inputs import pack_inputs
from feedline._runner.call import Attempt
from feedline._runner.connections import Connections
from feedline._service.checkpoint import check_counter
from feedline._service.holds import Hold
from feedline._service.readiness import POLL_SECONDS, Wanted, id_for_workers, wait_until_ready
from feedline._service.rest import ControlPlane
from feedline._transport.compile_watch import Timekeeper
from feedline.errors import ArgumentError, FeedlineError, LimitError, StateError, UnavailableError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# After one loss the next worker tries the samples in a spare process, so a second loss means that this did not help.
_MOST_LOSSES = 2


class Runner:
    """Get one from `Client.runner`, and call it. Any number of threads may do so at once.

    Attributes:
        name, version: What it was opened with, after defaults.
        inputs: The names of the inputs that every call must give.
    """

    def __init__(
        self,
        control: ControlPlane,
        name: str,
        *,
        version: Wanted,
        layouts: Mapping[str, str] | None,
        ragged: Any,
        strings: Any,
        framework: str,
        device: Any,
        timeout: float,
    ) -> None:
        self._framework = framework_for(framework, device)
        description = wait_until_ready(control, name, version, timeout)
        if not description.get("inputs"):
            raise ArgumentError(
                f"pipeline '{name}' has no external_source, so it takes no inputs. Use client.loader('{name}')."
            )
        self.name = name
        self.version: str = description["version"]
        self.inputs: tuple[str, ...] = tuple(each["name"] for each in description["inputs"])
        self._description, self._source_ends = description, source_ends(description)
        self._layouts = _check_layouts({} if layouts is None else layouts, self.inputs)
        self._names = [output["name"] for output in description["outputs"]]
        self._ragged = output_positions(ragged, self._names, "ragged")
        self._strings = string_positions(strings, description["outputs"])
        self._url, self._timeout = control.url, timeout
        self._timekeeper = Timekeeper()
        self._connections = Connections(control)
        self._connections.refresh(timeout)
        self._close = weakref.finalize(self, self._connections.close)
        self._close.atexit = False
        self._hold: Hold | None = Hold(control, description)

    def __call__(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        seed: int | None = None,
        epoch: int = 0,
        position: int = 0,
        **named: Any,
    ) -> Batch:
        """Run the pipeline on one batch of any size. The same arguments always give the same result.

        Args:
            inputs: The inputs as a dictionary, for names that cannot be keywords here.
            seed: The default is the pipeline's.
            epoch: With `seed` and `position`, it decides every random draw.
            position: That of the first row. The others follow it.
            named: For each input, a list of arrays, `bytes` or `str`, one array whose first axis counts the samples,
                or a single `bytes` or `str`.
        """
        if os.getpid() != self._connections.pid:
            raise StateError(
                "this runner was opened before a fork and belongs to the parent. Open one in this process."
            )
        headers, pieces = pack_inputs(self._merged(inputs, named), self._description["inputs"], self._layouts)
        header = wire.Call(
            pipeline=self.name,
            version=id_for_workers(self._description),
            digest=self._description["digest"],
            seed=self._description["seed"] if seed is None else check_seed(seed),
            epoch=check_counter("epoch", epoch),
            position=check_counter("position", position),
            inputs=headers,
        )
        batch, memories = self._call_with_retries(header, pieces)
        spans = spans_of(batch, self._names, self._ragged, (), self._strings)
        outputs = [
            as_strings(flat, span.shapes, f"the output '{span.name}'")
            if span.is_text
            else self._framework.output_from_host(flat, span)
            for flat, span in ((memory.view(span.dtype), span) for memory, span in zip(memories, spans, strict=True))
        ]
        return Batch(outputs, self._names, batch, header.epoch, 0, self._framework.name, self._source_ends)

    def close(self) -> None:
        """Close the connections, once the calls that are under way have ended. Batches stay valid."""
        self._close()
        self._hold = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise StateError("a runner cannot be pickled. Open one in each process.")

    def _merged(self, inputs: Any, named: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping | None):
            raise ArgumentError(f"give the inputs by name, as in run({self.inputs[0]}=samples), not {brief(inputs)}.")
        given = dict(inputs or {})
        if twice := given.keys() & named.keys():
            raise ArgumentError(f"the input '{min(twice)}' is given twice.")
        for name in ("seed", "epoch", "position"):
            if name in self.inputs and name not in given:
                raise ArgumentError(f"the input '{name}' is named as an option is. Write run({{'{name}': samples}}).")
        return given | named

    def _call_with_retries(
        self, header: wire.Call, pieces: Sequence[np.ndarray]
    ) -> tuple[wire.Batch, list[np.ndarray]]:
        """Try each worker in turn, again and again until the timeout while one may yet answer."""
        deadline, losses, connections = Deadline(self._timeout, pauses=True), 0, self._connections
        search = Search(self._url, deadline, "call")
        search.passing += (BusyError,)
        while deadline.left:
            if not (chosen := connections.acquire(search.refusals)):
                search.end_round(connections.kind)
                connections.try_refresh(max(deadline.left, POLL_SECONDS))
                continue
            connection, worker = chosen
            can_move = functools.partial(connections.has_a_readier_one, worker, list(search.refusals))
            attempt = Attempt(connection, self._timekeeper, can_move)
            try:
                answer = attempt.make(header, pieces, deadline)
                connections.mark_answered(worker)
                return answer
            except FeedlineError as error:
                if not is_of_the_worker(error):
                    raise
                search.add(worker["address"], error)
            finally:
                connections.release(connection)
            failure = search.refusals[worker["address"]]
            if not isinstance(failure, LimitError):
                connections.mark_failed(connection, failure, attempt.lost or attempt.moved or not attempt.accepted)
            if attempt.lost:
                _suspect(header, failure, losses := losses + 1)
            elif attempt.moved and attempt.accepted:
                # That worker still goes on to the samples, so one of them could kill both.
                header.suspicion = max(header.suspicion, wire.SUSPICION_HOST)
        raise search.timed_out(connections.kind)


def _suspect(header: wire.Call, failure: FeedlineError, losses: int) -> None:
    """Have the next worker warned, or give up."""
    if losses >= _MOST_LOSSES:
        raise UnavailableError(
            f"{losses} workers were lost while they had this call, so it is not sent to another: one of its samples "
            f"may be what kills them. The last: {failure}"
        )
    log.warning("a worker was lost during a call, which is made again: %s", failure)
    header.suspicion = wire.SUSPICION_DEVICE if isinstance(failure, BrokenGpuError) else wire.SUSPICION_HOST


def _check_layouts(layouts: Any, inputs: Sequence[str]) -> dict[str, str]:
    if not isinstance(layouts, Mapping):
        raise ArgumentError(f"'layouts' must be a dictionary such as {{'{inputs[0]}': 'HWC'}}, not {brief(layouts)}.")
    refuse_unknown("input in 'layouts'", layouts, inputs)
    return {name: check_value(f"layouts[{name!r}]", layout, "str") for name, layout in layouts.items()}
