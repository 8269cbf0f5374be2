"""The formats that only libsndfile decodes, and those that nothing here does."""

import io
import struct

import numpy as np
import pytest
import soundfile

from feedline_server.graph.context import SampleError
from feedline_server.ops.audio.decoding import library
from tests.server.ops.audio.sounds import decode_alone, encoded, patched, read, sound
from tests.support import assert_same

pytestmark = pytest.mark.slow

# The first two keep their headers outside the file, and libsndfile cannot read back the DWVW that it writes.
KINDS = [
    f"{container} {coding}"
    for container in sorted(set(soundfile.available_formats()) - {"RAW", "SD2"})
    for coding in soundfile.available_subtypes(container)
    if not coding.startswith(("DWVW", "MPEG"))
]
WITHOUT_A_LENGTH = ("IRCAM", "PAF", "PVF", "XI")

ID3 = b"ID3\3\0\0\0\0\x10\0" + b"TIT2\0\0\0\2\0\0\0a".ljust(2048, b"\0")
ID3V1 = b"TAG".ljust(128, b"x")
APE = b"APETAGEX" + np.random.default_rng(0).bytes(50_000)


def refusal(file):
    with pytest.raises(SampleError) as caught:
        decode_alone(file)
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_all_that_the_library_writes_is_read_unless_it_is_cut_short(kind):
    file = encoded(kind, sound(9000, 1), 8000)
    assert_same([decode_alone(file)], [read(file)])
    for size in (5, 11, 30, len(file) // 2, len(file) - 3) * (not kind.startswith(WITHOUT_A_LENGTH)):
        message = refusal(file[:size])
        assert "cut short" in message or size < 40 or kind.startswith(("HTK", "FLAC"))


@pytest.mark.parametrize("container", ["WAV", "AIFF", "AU", "CAF", "NIST", "MAT4", "MAT5"])
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
def test_either_byte_order(container, endian):
    soundfile.write(buffer := io.BytesIO(), sound(), 16000, "PCM_16", endian, container)
    file = buffer.getvalue()
    assert_same([decode_alone(file)], [read(file)])
    assert "cut short" in refusal(file[:-2])


def test_what_follows_the_sound_or_has_no_size_yet():
    w64, aiff, au = (encoded(f"{container} PCM_16") for container in ("W64", "AIFF", "AU"))
    chunk = b"junk".ljust(16, b"\1") + struct.pack("<Q", 64) + b"x" * 40
    files = [
        patched(w64 + chunk, 16, "<Q", len(w64) + 64),
        ID3 + aiff,
        patched(patched(aiff, 4, ">I", 0), aiff.index(b"SSND") + 4, ">I", 0),
        patched(au, 8, ">I", 2**32 - 1),
    ]
    assert_same(list(map(decode_alone, files)), list(map(read, [w64, aiff, aiff, au])))


def mp3(values, rate=44100, mode="VARIABLE"):
    soundfile.write(file := io.BytesIO(), values, rate, format="MP3", bitrate_mode=mode, compression_level=0.5)
    return file.getvalue()


def burst(channels, loud_first=True):
    """Its frames differ in size, so that a length estimated from the first is far too short or too long."""
    values = np.zeros((60_000, channels))
    values[:8000] = np.random.default_rng(0).normal(0, 0.2, (8000, channels))
    return values if loud_first else values[::-1]


def without_xing(file):
    return file[file.index(file[:2], file.index(b"LAME") + 36) :]


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (48000, 1), (22050, 2), (8000, 1)])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize("loud_first", [True, False])
def test_mp3_gives_all_its_sound_with_any_tags_and_without_a_header(rate, channels, mode, loud_first, capfd):
    file = mp3(burst(channels, loud_first), rate, mode)
    want, bare = read(file), without_xing(file)
    assert len(want) == 60_000
    whole = decode_alone(bare)
    delay = 1105  # of LAME and of the decoder, which only the header tells
    assert_same([whole[delay : delay + len(want)]], [want], atol=1e-6)
    assert len(whole) < len(want) + delay + 2 * 1152
    for before, after in [(b"", b""), (ID3, ID3V1), (ID3 + ID3 + bytes(5000), APE + ID3V1), (b"\7" * 99, bytes(99))]:
        assert_same([decode_alone(before + stream + after) for stream in (file, bare)], [want, whole])
    assert capfd.readouterr().err == ""


def test_mp3_without_a_header_where_there_is_no_memfd(monkeypatch):
    file = without_xing(mp3(burst(2)))
    want = decode_alone(file)
    monkeypatch.setattr(library, "has_memfd", lambda: False)
    assert len(read(file)) < 60_000 < len(want)
    assert_same([decode_alone(file)], [want])


def test_mp3_in_wav_and_joined_mp3_files_lose_nothing():
    file = mp3(burst(2))
    bare = without_xing(file)
    want = decode_alone(bare)
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 0x55, 2, 44100, 16000, 1, 0)
    wav = b"RIFF" + struct.pack("<I", 36 + len(bare)) + b"WAVE" + form + b"data" + struct.pack("<I", len(bare)) + bare
    assert_same([decode_alone(wav)], [want])
    joined = decode_alone(2 * (ID3 + file + ID3V1))
    assert_same([joined[: len(want)], joined[-len(want) :]], [want, want], atol=1e-6)


@pytest.mark.parametrize(
    ("head", "size", "frames"),
    [("ffff40c0", 136, 384), ("fffd80c0", 417, 1152), ("fff580c0", 417, 1152), ("fffb00c0", 500, 1152)],
    ids=["layer I", "layer II", "layer II of MPEG-2", "a free bit rate"],
)
def test_the_other_kinds_of_mpeg_frame(head, size, frames):
    assert decode_alone(bytes.fromhex(head).ljust(size, b"\0") * 20).shape == (20 * frames, 1)


def test_a_bad_mp3_file_is_named_with_the_cause():
    file = mp3(sound(60_000), 48000, "CONSTANT")
    bare, middle = without_xing(file), file.index(file[:4], len(file) // 2)
    for cut in (file[:-1], file[:middle], file[:100], bare[:-1], ID3[:-1], ID3 + file[: middle + 2]):
        assert "cut short" in refusal(cut)
    assert "other bytes between its frames" in refusal(patched(file, middle, "B", 0x7F))
    assert "changes its rate, layer or channels" in refusal(file + mp3(sound(), 22050))


@pytest.mark.parametrize("kind", ["MP3 MPEG_LAYER_III", "AIFF PCM_16", "CAF PCM_16", "W64 PCM_16", "NIST PCM_16"])
def test_no_damage_to_a_header_raises_another_error(kind):
    file, refused = encoded(kind, sound(3000)), 0
    for damaged in (patched(file, place, "B", byte) for place in range(200) for byte in (0, 0x39, 0xFF)):
        try:
            decode_alone(damaged)
        except SampleError:
            refused += 1
    assert refused


def shortened(file):
    return file[:1024].replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00")[:1024] + b"ajkg" + bytes(500)


def in_two_blocks(file):
    return file[:-1] + b"\2" + (100).to_bytes(3, "little") + bytes(101)


@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        (None, b"\0\0\0\x1cftypM4A ", "MP4 or M4A"),
        (None, b"\xff\xf1\x50\x80", "AAC"),
        (None, ID3 + b"\xff\xf9\x50\x80", "AAC"),
        (None, bytes.fromhex("3026b2758e66cf11"), "WMA"),
        (None, bytes.fromhex("1a45dfa3"), "WebM"),
        (None, b"#!AMR-WB\n", "AMR"),
        (None, b"wvpk", "WavPack"),
        (None, b"<!DOCTYPE html>", "unknown (it starts with b'<!DOCTYP')"),
        (None, "a transcript".encode("utf-16"), "unknown"),
        ("NIST PCM_16", shortened, "NIST SPHERE coded as 'pcm,embedded-shorten-v2.00'"),
        ("WAV ULAW", lambda file: patched(file, 20, "<H", 0x161), "WAV coded as WMA"),
        ("WAV DOUBLE", lambda file: patched(file, 20, "<H", 1), "WAV coded as PCM with 64 bits"),
        ("CAF PCM_16", lambda file: file.replace(b"lpcm", b"aac "), "CAF coded as 'aac'"),
        ("AIFF ULAW", lambda file: file.replace(b"ulaw", b"MAC3"), "AIFF coded as 'MAC3'"),
        ("VOC PCM_16", in_two_blocks, "VOC in several blocks"),
    ],
)
def test_another_format_is_named_and_not_called_damaged(kind, change, name):
    message = refusal(change(encoded(kind)) if kind else change + b"x" * 1000)
    assert f"format is {name}" in message and "Convert it" in message and "damaged" not in message
