"""The low-pass filter that sound goes through when its rate falls."""

import io
import wave

import numpy as np
import pytest
import scipy.signal
import scipy.special

from feedline import fn
from tests.support import assert_same, compute

slow = pytest.mark.slow


def tones(frequencies, rate, length):
    return np.sin(2 * np.pi * np.arange(length)[:, None] * np.array(frequencies) / rate).astype(np.float32)


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def scaled(device, samples, scales, **options):
    scales = [np.array(scale, np.float32) for scale in scales]
    return compute(device, lambda x, scale: fn.audio_resample(x, scale=scale, **options), samples, scales)


def decibels(signals):
    return 10 * np.log10(2 * np.mean(signals.astype(float) ** 2, axis=0))


def test_the_decoder_removes_a_tone_that_the_new_rate_cannot_hold():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 48000, 0, "NONE", ""))
        writer.writeframes((32767 * tones([1000, 13000], 48000, 9600)).astype("<i2").tobytes())
    samples = [np.frombuffer(file.getvalue(), np.uint8)]
    (filtered,) = compute("cpu", lambda x: fn.decoders.audio(x, sample_rate=16000)[0], samples)
    (folded,) = compute("cpu", lambda x: fn.decoders.audio(x, sample_rate=16000, antialias=False)[0], samples)
    assert_same([filtered[16:-16]], [tones([1000, 0], 16000, 3200)[16:-16]], atol=1e-3)
    assert_same([folded], [tones([1000, -3000], 16000, 3200)], atol=1e-3)


@slow
@pytest.mark.parametrize("rate", [48000, 44100, 22050, 18500, 192000])
@pytest.mark.parametrize(("quality", "width", "stop"), [(50, 0.12, -60), (100, 0.06, -95)])
def test_the_bands_are_those_of_the_reference_page(rate, quality, width, stop):
    kept, removed = np.arange(80, 8001 - 8000 * width, 80), np.linspace(8000 + 8000 * width, rate / 2 - 10, 100)
    samples = [tones(frequencies, rate, rate // 5) for frequencies in (kept, removed)]
    got = compute("cpu", lambda x: fn.audio_resample(x, in_rate=rate, out_rate=16000, quality=quality), samples)
    passed, stopped = (decibels(signals[200:-200]) for signals in got)
    assert np.abs(passed).max() < 0.02 and stopped.max() < stop


@slow
@pytest.mark.parametrize(
    "options", [{"in_rate": 44100, "out_rate": 16000}, {"scale": 160 / 441 - 1e-7}, {"out_length": 1600}], ids=str
)
def test_every_form_agrees_with_scipy(device, options):
    signals = tones([100, 3000, 6000, 10000, 13000, 21000], 44100, 4410)
    (got,) = compute(device, lambda x: fn.audio_resample(x, **options), [signals])
    want = scipy.signal.resample_poly(signals, 160, 441)
    assert_same([got[16:-16]], [want[16:-16]], atol=3e-3)


def low_passed(x, step, length, lobes):
    def kernel(distances):
        inside = np.sqrt(np.maximum(1 - (distances / lobes) ** 2, 0))
        return np.sinc(distances) * scipy.special.i0(1.5 * lobes**0.5 * inside) * (inside > 0)

    area = kernel(np.arange(-lobes, lobes, 1e-3)).sum() * 1e-3
    return kernel(np.arange(len(x)) / step - np.arange(length)[:, None]) @ x / (area * step)


@slow
@pytest.mark.parametrize(("quality", "lobes"), [(0, 3), (50, 16), (100, 64)])
def test_each_sample_has_the_filter_of_its_own_rate(device, quality, lobes):
    samples = [noise(*shape) for shape in [(900, 3), (1, 1), (0, 2), (333, 1), (40, 0), (5000, 1), (20, 2), (700, 1)]]
    scales = np.float32([0.5, 0.3, 0.1, 0.999, 0.5, 0.003, 0.01, 0.07])
    got = scaled(device, samples, scales, quality=quality)
    lengths = [450, 1, 0, 333, 20, 16, 1, 50]
    want = [low_passed(x, 1 / float(s), n, lobes) for x, s, n in zip(samples, scales, lengths, strict=True)]
    assert_same(got, [x.astype(np.float32) for x in want], atol=1e-3)
    assert_same(got, scaled("cpu", samples, scales, quality=quality), atol=2e-6)


@slow
def test_a_rate_that_does_not_fall_is_not_filtered(device):
    samples, scales = [noise(500)] * 3, [1, 1.001, 3]
    assert_same(scaled(device, samples, scales), scaled(device, samples, scales, antialias=False))


@slow
def test_extreme_ratios_need_no_more_taps_than_the_signal_has_values(device):
    level = np.ones(100_000, np.float32)
    got = scaled(device, [level] * 3, [2.0**-11, 2.0**-30, 1e-40])
    assert list(map(len, got)) == [49, 1, 1]
    np.testing.assert_allclose(got[0][16:-16], 1, atol=1e-3)
    np.testing.assert_allclose([got[1][0], got[2][0]], [100_000 * 2.0**-30, 0], rtol=1e-3, atol=1e-9)


@slow
def test_unsigned_silence_has_no_click_at_its_ends(device):
    assert_same(scaled(device, [np.full(400, 128, np.uint8)], [0.25]), [np.full(100, 128, np.uint8)])
