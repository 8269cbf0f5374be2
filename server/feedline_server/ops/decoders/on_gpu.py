"""Decodes a batch on a GPU worker: baseline JPEGs in kernels, and meanwhile every other file on CPU threads.

A file that the kernels will not vouch for goes to the CPU too, and the batch is then queued again. That is
rare, and it means that an odd file is neither lost nor decoded differently from on a CPU worker.
"""

import concurrent.futures
import functools

import numpy as np

from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged
from feedline_server.ops.decoders.jpeg.gpu.launch import queue_decoding, scratch_bytes
from feedline_server.ops.decoders.jpeg.header import BASELINE
from feedline_server.ops.decoders.jpeg.layout import lay_out
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, refuse_damaged
from feedline_server.ops.decoders.on_cpu import decode_on_cpu
from feedline_server.ops.decoders.pictures import Pictures

# Neighbouring small pictures share a job, of about a millisecond, and one copy to the GPU.
_BYTES_A_JOB = 1 << 18


class GpuDecoding:
    """One batch. The CPU starts on its files as soon as this is made."""

    def __init__(self, batch: Batch, pictures: Pictures, files: Ragged, result: Extents) -> None:
        self._batch = batch
        self._pictures = pictures
        self._files = files
        self._result = result
        self._jobs: list[tuple[slice, Ragged, concurrent.futures.Future[None]]] = []
        self._divide(np.arange(len(files)), pictures.jpegs["kind"] == BASELINE)
        self.scratch_bytes = scratch_bytes(self._layout)

    def queue(self, stream: Stream, files: DeviceRagged, out: DeviceRagged) -> None:
        if len(self._layout.rows):
            queue_decoding(stream, self._layout, self._pictures.output_type, files, out, self._verdicts)
        for rows, pixels, decoding in self._jobs:
            stream.after(decoding)
            stream.copy(out.pointer + int(out.offsets[rows.start]) * out.dtype.itemsize, pixels.data, pixels.nbytes)

    def review(self) -> bool:
        """Raise for a bad file. Return whether the batch must be queued again."""
        for rows, _, decoding in self._jobs:
            try:
                decoding.result()
            except SampleError as error:
                raise SampleError(rows.start + error.row, str(error)) from None
        vouched = self._verdicts == COMPLETE
        if vouched.all():
            return False
        if not self._pictures.as_pillow:
            refuse_damaged(self._verdicts, self._layout.rows)
        self._divide(self._layout.rows, vouched)
        return True

    def _divide(self, rows: np.ndarray, for_kernels: np.ndarray) -> None:
        self._layout = lay_out(self._pictures, self._files, self._result, rows[for_kernels])
        self._verdicts = self._batch.allocate(4 * len(self._layout.rows)).view(np.uint32)
        if not len(rows := rows[~for_kernels]):
            return
        stretches = self._result.offsets[rows] // _BYTES_A_JOB
        for run in np.split(rows, np.flatnonzero((np.diff(rows) > 1) | (np.diff(stretches) > 0)) + 1):
            part = slice(int(run[0]), int(run[-1]) + 1)
            pixels = self._batch.room_for(self._result.part(part))
            decode = functools.partial(decode_on_cpu, self._pictures[part], self._files.part(part), pixels)
            self._jobs.append((part, pixels, self._batch.in_background(decode)))
