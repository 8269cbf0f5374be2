"""decoders.numpy"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.npy import Header, distinct_headers, parse_header, plain_arrays, require_whole
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.graph.trials import TypedByTrial
from feedline_server.ops.common.convert import convert
from feedline_server.ops.decoders.pictures import require_files
from feedline_server.ops.readers.fetch.cache import copy_each
from feedline_server.ops.user.python_call import TypesFound


@operator("decoders.numpy")
class DecodeNumpy(TypedByTrial, HostOperator):
    """Decode the bytes of .npy files, such as a tar shard's members. Nothing is ever unpickled.

    The number of axes and, without `dtype`, the type are those that most of the first batch has. An array that
    differs in them is a bad sample.
    """

    role = "decoder"

    encoded = Input("The bytes of .npy files.", host_needs=Needs.DATA)
    array = Output("Each file's array, in row-major order and this machine's byte order.")

    dtype: np.dtype | None = Arg("dtype", "The type to convert to, as `cast` does. The default is the stored one.")

    def declared_results(self, inputs: Sequence[Spec]) -> tuple[Spec, ...] | None:
        require_files(inputs[0])
        return self.results

    def compute(self, batch: Batch, files: Ragged) -> Ragged:
        wanted = self.results[0] if self.results else None
        if not (wanted and wanted.dtype.kind != "b" and (plain := plain_arrays(files, wanted.dtype, wanted.ndim))):
            return self._decode_any(batch, files)
        shapes, starts = plain
        arrays = batch.room_for(Extents.of(wanted, shapes))
        targets, sources, sizes = arrays.addresses, files.addresses + starts, arrays.counts * wanted.dtype.itemsize
        batch.in_parallel(lambda rows: copy_each(targets[rows], sources[rows], sizes[rows]), sizes)
        return arrays

    def _decode_any(self, batch: Batch, files: Ragged) -> Ragged:
        starts, which = distinct_headers(files)
        parsed = list(map(_header_or_fault, starts))
        kinds = [(self.dtype or one.dtype, len(one.shape)) if isinstance(one, Header) else None for one in parsed]
        if self.results is None and any(kinds):
            (dtype, ndim), _ = Counter(kind for number in which if (kind := kinds[number])).most_common(1)[0]
            raise TypesFound((Spec(dtype, (None,) * ndim),))
        refuse_rows(np.array([kind is None for kind in kinds])[which], lambda row: str(parsed[which[row]]))
        assert self.results
        headers, (wanted,) = [one for one in parsed if isinstance(one, Header)], self.results
        wanted_kind = wanted.dtype, wanted.ndim
        refuse_rows(
            np.array([kind != wanted_kind for kind in kinds])[which],
            lambda row: (
                f"the array is {headers[which[row]].dtype} of shape {list(headers[which[row]].shape)}, but the first "
                f"ones gave {wanted.dtype} with ndim {wanted.ndim}. Save all alike or, for the type, give 'dtype'."
            ),
        )
        shapes = np.array([one.shape for one in headers])[which]
        data_starts = np.array([one.data_start for one in headers])[which]
        data_ends = np.array([one.data_end for one in headers])[which]
        require_whole(files, shapes, data_ends)
        arrays = batch.room_for(Extents.of(wanted, shapes))
        is_plain = np.array([one.dtype == wanted.dtype and not (one.is_fortran or one.is_swapped) for one in headers])
        is_plain = is_plain[which] & (wanted.dtype.kind != "b")
        sources, sizes = files.addresses + data_starts, data_ends - data_starts

        def copy(rows: slice) -> None:
            copy_each(arrays.addresses[rows], sources[rows], sizes[rows] * is_plain[rows])
            for row in (rows.start + np.flatnonzero(~is_plain[rows])).tolist():
                arrays[row][...] = convert(_array_in(files[row], headers[which[row]]), wanted.dtype).reshape(
                    arrays[row].shape
                )

        batch.in_parallel(copy, sizes)
        return arrays


def _header_or_fault(start: bytes) -> Header | str:
    try:
        return parse_header(start)
    except DataError as error:
        return str(error)


def _array_in(file: np.ndarray, header: Header) -> np.ndarray:
    """Flat, and in row-major order."""
    data = file[header.data_start : header.data_end]
    values = data != 0 if header.dtype.kind == "b" else data.view(header.dtype)  # kernels count on 0 or 1
    values = values.byteswap() if header.is_swapped else values
    return values.reshape(header.shape, order="F").ravel() if header.is_fortran else values
