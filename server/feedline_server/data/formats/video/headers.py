"""What the first bytes of a packet say of its frame. Containers do not know it, or get it wrong."""

import re
from collections.abc import Iterator

import numpy as np

from feedline_server.data.formats.video.index import DROPPABLE, KEY

_START_CODE, _VOP = re.compile(b"\0\0\1"), b"\0\0\1\xb6"
# An MPEG-4 packet this short may only say that the frame is unchanged, for which FFmpeg gives none.
LONGEST_EMPTY_VOP = 8


class Headers:
    """For a codec whose headers are not read. `add` is given each packet in turn."""

    def __init__(self, is_one_to_one: bool) -> None:
        self.is_one_to_one = is_one_to_one  # each packet gives one frame
        self.may_reorder = False
        self.has_parameters = False  # among its packets, so that they may change on the way
        self.has_open_gops = False  # at a key frame after the first, the decoder keeps the frames before it
        self._flags: list[int] = []

    def add(self, data: bytes, is_key: bool) -> None:
        self._flags.append(KEY * is_key)

    def flags(self) -> np.ndarray:
        return np.array(self._flags, np.int64)

    def order(self) -> np.ndarray | None:
        """Each packet's frame, if the headers show it."""
        return None if self.may_reorder else np.arange(len(self._flags))


class _Vp8(Headers):
    def add(self, data: bytes, is_key: bool) -> None:
        self.is_one_to_one &= data[0] & 0x10 > 0  # show_frame
        self._flags.append(KEY * (data[0] & 1 == 0))


class _Vp9(Headers):
    def add(self, data: bytes, is_key: bool) -> None:
        # After one wrong size in the tables all packets are misplaced, and the decoder takes some of those for frames.
        has_marker = data[0] >> 6 == 2
        self.is_one_to_one &= has_marker
        super().add(data, is_key and has_marker)


class _Mpeg4(Headers):
    def add(self, data: bytes, is_key: bool) -> None:
        at = data.find(_VOP)
        # DivX and Xvid may pack a B-frame into the packet before it.
        is_packed = data.find(_VOP, at + 4) >= 0
        is_empty = at < 0 or len(data) - at <= LONGEST_EMPTY_VOP  # Xvid calls some of these key frames
        if is_empty or is_packed:
            self.is_one_to_one = False
        kind = data[at + 4] >> 6 if 0 <= at < len(data) - 4 else None
        self.may_reorder |= kind == 2
        self._flags.append(KEY * (is_key and kind == 0 and not (is_empty or is_packed)) | DROPPABLE * (kind == 2))

    def order(self) -> np.ndarray:
        """An I- or P-frame is shown after the B-frames that follow it."""
        order, references = np.arange(len(self._flags)) - 1, np.flatnonzero(self.flags() & DROPPABLE == 0)
        order[references] = np.append(references[1:], len(order)) - 1
        return order


class _NalUnits(Headers):
    def __init__(self, extradata: bytes, length_at: int) -> None:
        super().__init__(True)
        self._extradata = extradata
        has_lengths = len(extradata) > length_at and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
        self._length_bytes = (extradata[length_at] & 3) + 1 if has_lengths else 0
        self._has_new_parameters = False  # a key frame must then bring its own

    def _units(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Where each begins, and how far it reaches at least. Each has two bytes or more."""
        if width := self._length_bytes:
            end = 0
            while (at := end + width) < len(data) - 1:
                end = at + int.from_bytes(data[end:at])
                yield at, end
        else:
            for code in _START_CODE.finditer(data, 0, len(data) - 2):
                yield code.end(), data.find(b"\0\0\1", code.end()) - 1

    def _note_parameters(self, unit: bytes) -> None:
        self.has_parameters = True
        self._has_new_parameters |= unit not in self._extradata


class _H264(_NalUnits):
    def add(self, data: bytes, is_key: bool) -> None:
        flags, kinds, recovers = 0, set(), False
        for at, end in self._units(data):
            kinds.add(kind := data[at] & 31)
            if kind in (7, 8):
                self._note_parameters(data[at:end])
            elif kind == 6:  # a recovery point, which is whole at once
                recovers |= data[at + 1] == 6 and data[at + 3 : at + 4] >= b"\x80"
            elif kind in (1, 5):
                # first_mb_in_slice is 0, and slice_type follows. Both are Exp-Golomb codes.
                bits = data[at + 1]
                is_intra = bits >> 4 == 0b1011 or bits == 0b10001000
                self.may_reorder |= bits >> 4 == 0b1010 or bits >> 2 == 0b100111
                if (kind == 5 or (recovers and is_intra)) and (kinds >= {7, 8} or not self._has_new_parameters):
                    flags = KEY
                    self.has_open_gops |= kind != 5 and bool(self._flags)
                elif not data[at] & 0x60 and kinds <= {1, 6, 9}:
                    flags = DROPPABLE
                break
        self._flags.append(flags)


class _Hevc(_NalUnits):
    def __init__(self, extradata: bytes, reorder_depth: int) -> None:
        super().__init__(extradata, 21)
        self.may_reorder = reorder_depth > 0
        self._layers: list[int] = []

    def add(self, data: bytes, is_key: bool) -> None:
        flags, kinds, layer = 0, set(), 0
        for at, end in self._units(data):
            kinds.add(kind := data[at] >> 1 & 63)
            if 32 <= kind <= 34:
                self._note_parameters(data[at:end])
            elif kind < 32:
                layer = data[at + 1] & 7
                if 16 <= kind <= 21 and (kinds >= {33, 34} or not self._has_new_parameters):
                    flags = KEY
                    self.has_open_gops |= kind == 21 and bool(self._flags)
                elif kind < 16 and kind % 2 == 0 and not kinds & {32, 33, 34}:
                    flags = DROPPABLE
                break
        self._flags.append(flags)
        self._layers.append(layer)

    def flags(self) -> np.ndarray:
        """A frame that its own temporal layer does not need may be needed by a higher one."""
        return super().flags() & ~(DROPPABLE * (np.array(self._layers) < max(self._layers)))


def headers_for(codec: str, extradata: bytes, reorder_depth: int) -> Headers:
    match codec:
        case "h264":
            return _H264(extradata, 4)
        case "hevc":
            return _Hevc(extradata, reorder_depth)
        case "mpeg4":
            return _Mpeg4(True)
        case "vp8":
            return _Vp8(True)
        case "vp9":
            return _Vp9(True)
    return Headers(codec in ("av1", "mjpeg", "prores", "ffv1"))
