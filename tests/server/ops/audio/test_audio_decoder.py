import io
import wave

import numpy as np
import pytest

from feedline import fn, types
from feedline.errors import DataError
from feedline_server.graph.context import SampleError
from feedline_server.ops.audio.decoding import library
from tests.server.ops.audio.sounds import as_samples, decode_alone, decoded, encoded, patched, read, sound
from tests.support import assert_same, compute, outputs_of

pytestmark = pytest.mark.slow

LOSSLESS = ["WAV PCM_U8", "WAV PCM_16", "WAV PCM_24", "WAV PCM_32", "WAVEX PCM_24", "RF64 PCM_16", "FLAC PCM_16"]
INTEGERS = [*LOSSLESS, "FLAC PCM_S8", "FLAC PCM_24", "WAV ULAW", "WAV IMA_ADPCM"]
INTEGERS += ["AIFF PCM_24", "W64 PCM_16", "NIST ULAW", "CAF ALAC_16", "AU PCM_S8"]
FLOATS = ["WAV FLOAT", "WAVEX DOUBLE", "OGG VORBIS", "OGG OPUS", "AIFF FLOAT", "W64 DOUBLE", "MP3 MPEG_LAYER_III"]


def assorted(kinds):
    return [
        encoded(kind, sound(5001 + 900 * i, 1 + i % 2), [8000, 16000, 48000][i % 3]) for i, kind in enumerate(kinds)
    ]


def test_every_format_gives_what_the_library_reads(device):
    files = assorted(INTEGERS + FLOATS)
    audio, rates = decoded(files, device)
    assert_same(audio, [read(file) for file in files])
    assert_same(rates, [np.array([8000, 16000, 48000][i % 3], np.float32) for i in range(len(files))])


@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_integers_keep_their_bits_and_floats_are_scaled(dtype):
    files, limits = assorted(INTEGERS), np.iinfo(dtype)
    floats = [encoded(kind, 2 * sound()) for kind in FLOATS]
    scaled = [np.clip(read(file).astype(float) * limits.max, limits.min, limits.max) for file in floats]
    audio, _ = decoded(files + floats, dtype=getattr(types, dtype.upper()))
    assert_same(audio[: len(files)], [read(file, dtype) for file in files])
    assert_same(audio[len(files) :], [np.trunc(x + np.copysign(0.5, x)).astype(dtype) for x in scaled])


def test_plain_wav_needs_no_library(monkeypatch):
    values = np.array([[0, 1], [-32768, 32767], [5, -5]], np.int16)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 22050, 0, "NONE", ""))
        writer.writeframes(values.tobytes())
    monkeypatch.delattr(library, "opened")
    audio, rates = decoded([file.getvalue()], dtype=types.INT16)
    assert_same(audio, [values])
    assert rates == [22050]


@pytest.mark.parametrize("downmix", [False, True])
def test_mixing_and_resampling_to_a_rate_for_each_sample(downmix):
    files = assorted(["WAV PCM_16", "FLAC PCM_16", "OGG VORBIS", "WAV PCM_24", "FLAC PCM_24", "WAV FLOAT"])
    own, asked = np.float32([8000, 16000, 48000] * 2), np.float32([11025, 17123.5, 16000, 0, 16000, 16000])
    rates = np.where(asked > 0, asked, own)
    got = compute(
        "cpu",
        lambda x, rate: tuple(fn.decoders.audio(x, sample_rate=rate, downmix=downmix, quality=20)),
        as_samples(files),
        list(map(np.array, asked)),
    )
    want = compute(
        "cpu",
        lambda x, old, new: fn.audio_resample(x, in_rate=old, out_rate=new, quality=20),
        [read(file).mean(axis=1) if downmix else read(file) for file in files],
        list(map(np.array, own)),
        list(map(np.array, rates)),
    )
    assert_same(got[0], want)
    assert got[1] == rates.tolist()


def test_preemphasis_does_not_run_across_a_files_channels():
    def emphasised(channels, pick=lambda audio: audio):
        files = as_samples([encoded("WAV PCM_16", sound(50, channels))])
        return compute("cpu", lambda x: fn.preemphasis_filter(pick(fn.decoders.audio(x)[0])), files)

    with pytest.raises(DataError, match=r"preemphasis_filter.*one channel.*downmix=True"):
        emphasised(2)
    np.testing.assert_array_equal(np.ravel(emphasised(1)), np.ravel(emphasised(2, lambda audio: audio[:, 0])))


def test_harmless_oddities_are_read():
    wav, flac, ogg = map(encoded, ["WAV PCM_16", "FLAC PCM_16", "OGG VORBIS"])
    tagged = wav[:12] + b"junk\3\0\0\0abc\0" + wav[12:] + b"LIST\4\0\0\0INFO"
    files = [
        patched(tagged, 4, "<I", len(tagged) - 8),
        patched(patched(wav, 4, "<I", 2**32 - 1), 40, "<I", 2**32 - 1),  # written to a pipe
        b"ID3\3\0\0\0\0\1\2" + bytes(130) + flac,
        flac + b"TAG" + bytes(125),
        ogg + b"TAG" + bytes(125),
        b"ID3\3\0\0\0\0\1\2" + bytes(130) + wav,
        encoded("RF64 PCM_16") + b"TAG" + b"x" * 125,
    ]
    assert_same(decoded(files)[0], [read(file) for file in (wav, wav, flac, flac, ogg, wav, wav)])


@pytest.mark.parametrize("rate", [7000, 11025, 96000, 100_010])
def test_flac_at_every_way_of_stating_a_rate_and_a_length(rate):
    files = [encoded("FLAC PCM_16", sound(frames, 1), rate) for frames in (1, 192, 300, 1152, 4096, 4097)]
    files.append(encoded("FLAC PCM_16", np.zeros((600_000, 3)), rate))
    assert_same(decoded(files)[0], [read(file) for file in files])


def flipped(file, place):
    return patched(file, place, "B", file[place] ^ 0x10)


def without_a_page(file):
    last = file.rindex(b"OggS")
    return file[: file.rindex(b"OggS", 0, last)] + file[last:]


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("WAV PCM_16", lambda file: b"", "is empty"),
        ("AIFF PCM_16", lambda file: file[:-1], "cut short"),
        ("WAV PCM_16", lambda file: file[:-1], "cut short"),
        ("WAV ULAW", lambda file: file[:-100], "cut short"),
        ("RF64 PCM_16", lambda file: file[:-100], "cut short"),
        ("WAV PCM_16", lambda file: patched(file, 40, "<I", 0)[:44], "holds no sound"),
        ("WAV PCM_16", lambda file: patched(file, 40, "<I", 1000), "goes on beyond the length"),
        ("WAV PCM_16", lambda file: patched(file, 22, "<H", 1), "contradicts itself"),
        ("WAV PCM_16", lambda file: patched(file, 24, "<I", 8000), "contradicts itself"),
        ("WAV PCM_16", lambda file: patched(file, 20, "<H", 0x1234), "libsndfile cannot decode"),
        ("FLAC PCM_16", lambda file: file[:30], "cut short"),
        ("FLAC PCM_16", lambda file: file[: len(file) // 2], "cut short"),
        ("FLAC PCM_16", lambda file: file[:-1], "is damaged"),
        ("FLAC PCM_16", lambda file: flipped(file, len(file) // 2), "is damaged"),
        ("FLAC PCM_16", lambda file: patched(file, 22, ">I", 4096), "length and format in its header"),
        ("FLAC PCM_16", lambda file: patched(file, 22, ">I", 2**32 - 1), "length and format in its header"),
        ("FLAC PCM_16", lambda file: flipped(file, 19), "length and format in its header"),
        ("FLAC PCM_16", lambda file: patched(file, 22, ">I", 0), "does not state a length"),
        ("OGG VORBIS", lambda file: file[:-1], "cut short"),
        ("OGG OPUS", lambda file: file[: file.rindex(b"OggS")], "cut short"),
        ("OGG VORBIS", lambda file: flipped(file, len(file) - 200), "fails its checksum"),
        ("OGG OPUS", without_a_page, "a page is missing"),
        ("OGG VORBIS", lambda file: file + file, "more than one stream"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(kind, damage, message):
    long = encoded("FLAC PCM_16", sound(140_000))  # so that the bad one is in a later job
    with pytest.raises(DataError, match=f"sample 1 .*{message}"):
        decoded([long, damage(encoded(kind))])


@pytest.mark.parametrize("kind", ["WAV PCM_16", "FLAC PCM_16", "OGG VORBIS", "OGG OPUS"])
def test_damage_anywhere_is_refused_or_changes_nothing(kind):
    file, random = encoded(kind), np.random.default_rng(1)
    want, anywhere = read(file), random.integers(0, len(file), 150).tolist()
    # Nothing guards the values of a WAV file.
    places = range(44) if kind.startswith("WAV") else [*range(100), *anywhere, *range(len(file) - 20, len(file))]
    for place in [*range(100), *anywhere]:
        with pytest.raises(SampleError):
            decode_alone(file[:place])
    for damaged in (patched(file, place, "B", file[place] ^ bit) for place in places for bit in (1, 0x10, 0x80)):
        try:
            got = decode_alone(damaged)
        except SampleError:
            continue
        if kind.startswith("WAV") and damaged[40] == file[40] ^ 1:
            got = np.concatenate([got, want[len(got) :]])  # a stray byte is dropped
        assert_same([got], [want])


def test_the_reader_lists_sound_files_by_default(tmp_path):
    for name, kind in {"a.wav": "WAV PCM_16", "b.FLAC": "FLAC PCM_16", "c.ogg": "OGG VORBIS"}.items():
        (tmp_path / name).write_bytes(encoded(kind, sound(1000 + ord(name[0]))))
    (tmp_path / "a.txt").write_text("a transcript")
    audio, _ = fn.decoders.audio(fn.readers.file(file_root=str(tmp_path))[0])
    assert [len(x) for x in outputs_of("cpu", audio, 4)[0]] == [1097, 1098, 1099, 1097]


@pytest.mark.dali
@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ({}, 1e-6),
        ({"downmix": True}, 1e-6),
        ({"downmix": True, "dtype": "INT16"}, 1),
        ({"dtype": "INT32"}, 0),
        ({"sample_rate": 32000.0}, 1e-5),
        ({"sample_rate": 32000.0, "downmix": True, "dtype": "INT16", "quality": 10.0}, 1),
    ],
)
def test_against_dali(options, atol):
    from nvidia import dali

    def named(types):
        return options | {"dtype": getattr(types, options.get("dtype", "FLOAT"))}

    files = assorted(INTEGERS + ([] if "dtype" in options else FLOATS[:3]))
    with dali.Pipeline(len(files), 1, None) as pipeline:
        pipeline.set_outputs(
            *dali.fn.decoders.audio(dali.fn.external_source(lambda: as_samples(files)), **named(dali.types))
        )
    for got, want in zip(decoded(files, antialias=False, **named(types)), pipeline.run(), strict=True):
        assert_same(got, [np.array(sample) for sample in want], atol=atol)
