"""What the headers of AIFF, NIST, CAF and the like state: how the sound is coded, and where it ends.

Also the names of formats that cannot be decoded, so that such a file is not taken for a damaged one.
"""

import re
from typing import Literal, NamedTuple

Order = Literal["little", "big"]

# What SoX and FFmpeg write to a pipe, in place of a size that they do not know yet, is no less than this.
UNKNOWN_SIZE = 0x7F000000

_FOREIGN = {
    "MP4 or M4A": rb"....(ftyp|moov|mdat|styp)",
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]|ADIF",
    "WMA or WMV": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
    "AMR": rb"#!AMR",
    "SILK": rb".?#!SILK",
    "AC-3": rb"\x0b\x77",
    "DTS": rb"\x7f\xfe\x80\x01",
    "Shorten": rb"ajkg",
    "WavPack": rb"wvpk",
    "Monkey's Audio": rb"MAC ",
    "True Audio": rb"TTA1",
    "Musepack": rb"MPCK|MP\+",
    "DSD": rb"DSD |FRM8",
    "RealAudio": rb"\.RMF|\.ra\xfd",
    "MIDI": rb"MThd",
    "AVI": rb"RIFF....AVI ",
    "Flash Video": rb"FLV\x01",
    "an MPEG program or transport stream": rb"\0\0\x01\xba|(G.{187}){3}",
}
_OGG_CODINGS = {b"Speex   ": "Speex", b"\x7fFLAC": "FLAC", b"\x80theora": "Theora"}
_WAV_CODINGS = {
    0x0001: "PCM",
    0x0002: "MS ADPCM",
    0x0003: "floating point",
    0x0011: "IMA ADPCM",
    0x0022: "TrueSpeech",
    0x0045: "G.726",
    0x0057: "AMR",
    0x00FF: "AAC",
    0x0161: "WMA",
    0x028F: "G.722",
    0x2000: "AC-3",
    0x2001: "DTS",
}
_MPEG_IN_WAV = (0x0050, 0x0055)


class Container(NamedTuple):
    name: str  # for messages
    start: int = 0  # of the sound
    end: int = 0  # where the header says that the sound ends, or 0 if it does not say
    is_mpeg: bool = False
    is_last: bool = False  # whether libsndfile would take what follows the sound for more of it
    is_misread: bool = False  # whether it would take other bytes for sound, whatever part it got


def foreign_format(file: memoryview) -> str | None:
    return next((name for name, pattern in _FOREIGN.items() if re.match(pattern, file, re.DOTALL)), None)


def container_of(file: memoryview) -> Container | None:
    head = bytes(file[:64])
    match head[:4]:
        case b"RIFF" | b"RF64" | b"RIFX" if head[8:12] == b"WAVE":
            return _wav(file, "big" if head[:4] == b"RIFX" else "little")
        case b"FORM" if head[8:12] in (b"AIFF", b"AIFC"):
            place = _chunk(file, b"COMM", 12, "big")[0] + 18
            coding = _coded_as(file[place : place + 4]) if head[8:12] == b"AIFC" else ""
            return Container(f"AIFF{coding}", *_chunk(file, b"SSND", 12, "big"))
        case b"FORM" if head[8:12] in (b"8SVX", b"16SV"):
            return Container("8SVX", *_chunk(file, b"BODY", 12, "big", alignment=1), is_last=True)
        case b"caff":
            return Container(f"CAF{_coded_as(file[28:32])}", *_chunk(file, b"data", 8, "big", width=8, alignment=1))
        case b"riff":
            sound = _chunk(file, b"data", 40, "little", width=8, alignment=8, name_bytes=16, counted=24)
            return Container("W64", *sound, is_last=True)
        case b".snd" | b"dns.":
            order: Order = "big" if head.startswith(b".") else "little"
            start, size, code = (_number(file, place, 4, order) for place in (4, 8, 12))
            return Container(f"AU in its coding number {code}", start, _end(file, start, size))
        case b"NIST":
            return _nist(file)
        case b"OggS":
            packet = bytes(file[27 + head[26] :][:8])
            codings = (f" coded as {name}" for mark, name in _OGG_CODINGS.items() if packet.startswith(mark))
            return Container(f"Ogg{next(codings, '')}")
        case b"fLaC":
            return Container(f"FLAC with {(_number(file, 20, 2, 'big') >> 4 & 31) + 1} bits")
    return _rare(file, head)


def _rare(file: memoryview, head: bytes) -> Container | None:
    if head.startswith(b"Creative Voice"):
        return _voc(file)
    if head.startswith(b"2BIT"):
        frame = (1 + any(head[12:14])) * _number(file, 14, 2, "big") // 8
        return Container("AVR", 128, 128 + frame * _number(file, 26, 4, "big"))
    if head.startswith(b"ALawSoundFile"):
        return Container("WVE", 32, 32 + _number(file, 18, 4, "big"))
    if head.startswith(b"\x01\x04"):
        return Container("Akai MPC 2000", 42, 42 + 2 * (1 + any(head[21:22])) * _number(file, 30, 4, "little"))
    if head.startswith(b"\xf0\x7e") and len(head) > 21 and 8 <= head[6] <= 28:
        frames, in_a_packet = head[10] | head[11] << 7 | head[12] << 14, 120 // -(-head[6] // 7)
        return Container("MIDI Sample Dump", 21, 21 + 127 * -(-frames // in_a_packet))
    if head[20:31] == b"samplerate\0":  # the first of two matrices
        order: Order = "big" if any(head[:4]) else "little"
        kind, rows, columns, _, name_bytes = (_number(file, place, 4, order) for place in range(39, 59, 4))
        width = {0: 8, 1: 4, 2: 4}.get(kind // 10 % 10, 2)
        return Container("MATLAB 4", 59 + name_bytes, 59 + name_bytes + rows * columns * width)
    if head.startswith(b"MATLAB 5") and (name := bytes(file[:512]).find(b"wavedata")) > 0:
        size = _number(file, name + 12, 4, "big" if bytes(file[126:128]) == b"MI" else "little")
        return Container("MATLAB 5", name + 16, name + 16 + size, is_last=True)
    return None


def _number(file: memoryview, place: int, count: int, order: Order) -> int:
    return int.from_bytes(file[place : place + count], order)


def _coded_as(code: memoryview) -> str:
    return f" coded as {bytes(code).decode('latin-1').strip()!a}"


def _end(file: memoryview, start: int, size: int) -> int:
    return 0 if size <= 0 or size == 0xFFFFFFFF or size >= UNKNOWN_SIZE > len(file) else start + size


def _chunk(
    file: memoryview,
    name: bytes,
    place: int,
    order: Order,
    width: int = 4,
    alignment: int = 2,
    name_bytes: int = 4,
    counted: int = 0,
) -> tuple[int, int]:
    """The start and the stated end of its contents, both beyond the file if that ends sooner.

    A size has `width` bytes, and includes `counted` bytes of the chunk's own header.
    """
    while (start := place + name_bytes + width) <= len(file):
        size = _number(file, place + name_bytes, width, order) - counted
        if file[place : place + 4] == name:
            return start, _end(file, start, size)
        if not any(file[place:start]) or size < 0:  # not a chunk, so the library must judge
            return start, 0
        place = start + size + -size % alignment
    return start, start


def _wav(file: memoryview, order: Order) -> Container:
    form = _chunk(file, b"fmt ", 12, order)[0]
    coding, bits = _number(file, form, 2, order), _number(file, form + 14, 2, order)
    if coding == 0xFFFE:
        coding = _number(file, form + 24, 2, order)
    name = f"WAV coded as {_WAV_CODINGS.get(coding, f'format 0x{coding:04X}')}" + f" with {bits} bits" * (coding < 4)
    return Container(name, *_chunk(file, b"data", 12, order), is_mpeg=coding in _MPEG_IN_WAV)


def _voc(file: memoryview) -> Container:
    place = _number(file, 20, 2, "little")
    while True:
        kind, end = _number(file, place, 1, "little"), place + 4 + _number(file, place + 1, 3, "little")
        if kind in (0, 1, 9):  # the end of the file, and the two kinds of block that start a sound
            break
        place = end
    # SoX states a size that is 8 bytes too small.
    if len(file) > end + 9:
        return Container("VOC in several blocks", is_misread=True)
    return Container("VOC", place, end - 1)


def _nist(file: memoryview) -> Container:
    text = bytes(file[:1024]).partition(b"end_head")[0].decode("latin-1")
    fields = dict(re.findall(r"^(\w+) -\w+ (\S+)", text, re.MULTILINE))
    start = int(found[1]) if (found := re.match(r"NIST_1A\n *([0-9]+)\n", text)) else 1024
    coding = fields.get("sample_coding", "pcm")
    name = f"NIST SPHERE coded as {coding!a}"
    counts = [fields.get(key, "") for key in ("sample_count", "channel_count", "sample_n_bytes")]
    if "embedded" in coding or not all(count.isdecimal() for count in counts):
        return Container(name, start)
    frames, channels, width = map(int, counts)
    # Some corpora of telephone calls count the values of both channels.
    size = frames * width * (1 if start + frames * width == len(file) and coding != "pcm" else channels)
    return Container(name, start, start + size)
