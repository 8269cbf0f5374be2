"""The operators on signals and spectrograms, against NumPy and SciPy in double precision."""

import numpy as np
import pytest
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from feedline import Pipeline, fn, types
from feedline.errors import ArgumentError, DataError
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import assert_same, compute, outputs_of

slow = pytest.mark.slow


def signals(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def scalars(*values, dtype=np.float32):
    return [np.array(value, dtype) for value in values]


def assert_close(got, want, share=1e-5):
    """Within a share of each sample's largest value."""
    for one, other in zip(got, want, strict=True):
        assert_same([one], [other.astype(np.float32)], atol=share * np.abs(other).max(initial=1e-9))


@slow
@pytest.mark.parametrize("border", ["zero", "clamp", "reflect"])
def test_preemphasis_with_a_coefficient_for_each_sample(device, border):
    samples, coefficients = signals(5001, 1, 0, 2, 7), scalars(0.97, 0.5, 1, -2, 0)
    got = compute(device, lambda x, c: fn.preemphasis_filter(x, preemph_coeff=c, border=border), samples, coefficients)
    mode = {"zero": "constant", "clamp": "edge", "reflect": "reflect"}[border]
    want = [x - c * np.pad(x, (1, 0), mode)[:-1] if len(x) else x for x, c in zip(samples, coefficients, strict=True)]
    assert_same(got, want)


@slow
def test_preemphasis_rounds_and_saturates_integers(device):
    samples = [np.array([100, -30000, 30000, 3], np.int16)]
    got = compute(device, lambda x: fn.preemphasis_filter(x, preemph_coeff=0.26, dtype=types.INT16), samples)
    assert_same(got, [np.array([74, -30026, 32767, -7797], np.int16)])


def spectra(x, nfft, window_length, window_step, power=2, center_windows=True, reflect_padding=True, layout="ft"):
    x, lead = x.ravel().astype(np.float64), window_length // 2
    if center_windows:
        x = np.pad(x, (lead, window_length - lead), "reflect" if reflect_padding else "constant")
    window = np.sin(np.pi * (np.arange(window_length) + 0.5) / window_length) ** 2
    result = np.abs(np.fft.rfft(sliding_window_view(x, window_length)[::window_step] * window, nfft)) ** power
    return result.T if layout == "ft" else result


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"nfft": 512, "window_length": 320, "window_step": 160},
        {"nfft": 512, "window_length": 511, "window_step": 700, "reflect_padding": False, "power": 1},
        {"nfft": 400, "window_length": 400, "window_step": 160, "layout": "tf"},
        {"nfft": 252, "window_length": 3, "window_step": 97, "center_windows": False},
        {"nfft": 101, "window_length": 101, "window_step": 50, "layout": "tf", "power": 1},
        {"nfft": 45, "window_length": 40, "window_step": 33},
        {"nfft": 2, "window_length": 2, "window_step": 9},
        {"nfft": 1, "window_length": 1, "window_step": 9},
        {"nfft": 8192, "window_length": 8000, "window_step": 1500},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_spectrogram_of_any_size(device, options):
    samples = signals((3201, 1), (1, 3), (700, 1))
    got = compute(device, lambda x: fn.spectrogram(x, **options), samples)
    assert_close(got, [spectra(x, **options) for x in samples])


@slow
def test_a_loud_or_broken_window_leaves_its_neighbours_alone(device):
    (x,) = signals(512 * 20)
    x[512:1024], x[2048] = 0, np.nan
    (got,) = compute(device, lambda x: fn.spectrogram(x, window_step=512, center_windows=False), [x])
    assert not got[:, 1].any() and np.flatnonzero(np.isnan(got).any(axis=0)).tolist() == [4]


@pytest.mark.parametrize(("nfft", "axis", "power"), [(None, -1, 2), (16, 1, 1), (4, 0, 2)])
def test_power_spectrum_is_the_definition(nfft, axis, power):
    def by_definition(x):
        x = np.moveaxis(x, axis, -1)[..., :nfft]
        size = nfft or x.shape[-1]
        turns = np.exp(-2j * np.pi * np.outer(np.arange(x.shape[-1]), np.arange(size // 2 + 1)) / size)
        return np.moveaxis(np.abs(x @ turns) ** power, -1, axis)

    samples = signals((2, 101), (7, 10), (0, 3))
    got = compute("cpu", lambda x: fn.power_spectrum(x, nfft=nfft, axis=axis, power=power), samples)
    assert_close(got, list(map(by_definition, samples)))


def htk_bands(bins, count, rate):
    corners = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), count + 2))
    hertz = np.fft.rfftfreq(2 * bins - 2, 1 / rate)
    triangles = [np.interp(hertz, corners[i : i + 3], [0, 2 / (corners[i + 2] - corners[i]), 0]) for i in range(count)]
    return np.array(triangles)


@slow
@pytest.mark.parametrize(
    ("layout", "axis", "shapes"),
    [
        ("ft", 0, [(257, 40), (33, 1), (257, 0), (2, 3)]),
        ("tf", 1, [(40, 257), (0, 129)]),
        ("", 1, [(2, 65, 19), (3, 65, 2)]),
        ("", 0, [(65,), (129,)]),
    ],
)
def test_mel_bands_on_any_axis_and_any_number_of_frequencies(device, layout, axis, shapes):
    samples = [np.abs(x) for x in signals(*shapes)]
    options = {"nfilter": 40, "sample_rate": 16000, "mel_formula": "htk"}
    got = compute(device, lambda x: fn.mel_filter_bank(x, **options), samples, layout=layout)
    want = [np.moveaxis(np.tensordot(htk_bands(x.shape[axis], 40, 16000), x, (1, axis)), 0, axis) for x in samples]
    for one, other in zip(got, want, strict=True):
        assert_same([one], [other.astype(np.float32)], atol=1e-12, rtol=1e-5)


@slow
@pytest.mark.parametrize(("kind", "normalize"), [(1, False), *((k, n) for k in (2, 3, 4) for n in (False, True))])
def test_mfcc_is_scipys_transform(device, kind, normalize):
    samples = signals((2, 40, 37), (1, 7, 1), (3, 2, 5))
    got = compute(device, lambda x: fn.mfcc(x, n_mfcc=13, dct_type=kind, normalize=normalize, axis=1), samples)
    whole = [scipy.fft.dct(x.astype(float), kind, axis=1, norm="ortho" if normalize else None) for x in samples]
    assert_close(got, [x[:, :13] / (1 if normalize else 2) for x in whole])


@slow
def test_decibels_of_silence_and_of_nothing(device):
    samples = [np.array(values, np.float32) for values in ([4, 0.04, 0, 1e-30, -1], [0, 0], [])]
    got = compute(device, lambda x: fn.to_decibels(x, cutoff_db=-80), samples)
    assert_same(got, [np.array(db, np.float32) for db in ([0, -20, -80, -80, -80], [-80, -80], [])], atol=1e-4)


def resampled(x, step, length, lobes=16):
    distances = np.arange(len(x)) - step * np.arange(length)[:, None]
    return np.where(np.abs(distances) < lobes, np.sinc(distances) * np.cos(np.pi * distances / lobes / 2) ** 2, 0) @ x


@slow
@pytest.mark.parametrize(("quality", "lobes"), [(0, 3), (50, 16), (100, 64)])
def test_resampling_without_the_filter_is_a_windowed_sinc(device, quality, lobes):
    samples, rates = signals((900, 3), (1, 1), (0, 2), (333, 1), (40, 0)), scalars(24000, 8000, 100, 6001, 8000)
    options = {"in_rate": 16000, "quality": quality, "antialias": False}
    got = compute(device, lambda x, rate: fn.audio_resample(x, out_rate=rate, **options), samples, rates)
    lengths = [1350, 1, 0, 125, 20]
    want = [resampled(x, 16000 / float(r), n, lobes) for x, r, n in zip(samples, rates, lengths, strict=True)]
    assert_close(got, want, 2e-3 if quality else 6e-3)  # DALI's table is coarse, and its window a little wider


@slow
def test_resampling_keeps_the_phase_of_a_long_tone(device):
    tone = np.sin(0.1 * np.arange(300_000)).astype(np.float32)
    (got,) = compute(device, lambda x: fn.audio_resample(x, out_length=21_001), [tone])
    np.testing.assert_allclose(got[16:-16], np.sin(0.1 * np.arange(21_001) * 300_000 / 21_001)[16:-16], atol=1e-3)


@slow
def test_unfiltered_resampling_at_the_ends_of_its_range(device):
    samples, scales = signals(50, 50, 50), scalars(1, 0, 1e-40)
    got = compute(device, lambda x, scale: fn.audio_resample(x, scale=scale, antialias=False), samples, scales)
    assert_same(got, [samples[0], samples[1][:0], samples[2][:1]])


@slow
@pytest.mark.parametrize(
    ("values", "dtype", "want"),
    [
        (np.array([-1, 0, 1, 2], np.float32), types.UINT8, np.array([0, 128, 255, 255], np.uint8)),
        (np.array([0, 127, 128, 255], np.uint8), types.INT16, np.array([-32767, -128, 128, 32767], np.int16)),
        (np.array([-32767, 0, 32767], np.int16), types.FLOAT, np.array([-1, 0, 1], np.float32)),
    ],
)
def test_resampling_stretches_one_range_over_another(device, values, dtype, want):
    got = compute(device, lambda x: fn.audio_resample(x, scale=1, dtype=dtype), [values])
    assert_same(got, [want], atol=0.5 if want.dtype.kind != "f" else 1e-6)


@slow
def test_a_constant_signal_serves_every_row(device):
    def features(x):
        x = fn.audio_resample(fn.preemphasis_filter(x), scale=1.5)
        return fn.mel_filter_bank(fn.spectrogram(x), nfilter=9), *fn.nonsilent_region(x)

    (x,) = signals(700)
    for got, (want,) in zip(
        outputs_of(device, features(types.Constant(x)), 3), compute(device, features, [x]), strict=True
    ):
        assert_same(list(got), [want] * 3)


def loud_region(x, window_length, cutoff_db, reference_power=0.0):
    if not len(x):
        return 0, 0
    width = min(window_length, len(x))
    power = sliding_window_view(np.pad(x.astype(float) ** 2, (width - 1, 0)), width).mean(axis=1)
    loud = np.flatnonzero(power >= (reference_power or power.max()) * 10 ** (cutoff_db / 10))
    return (begin := max(loud[0] - width + 1, 0), loud[-1] + 1 - begin) if len(loud) else (0, 0)


def bursts():
    samples = signals(3000, 4096, 777, 50, 300, 1, 0)
    samples = [x * np.hanning(len(x)).astype(np.float32) ** 8 for x in samples]
    samples[4][:] = 0
    return samples


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"window_length": 64, "cutoff_db": -20},
        {"window_length": 1, "cutoff_db": -3},
        {"window_length": 100, "cutoff_db": -40, "reference_power": 0.5},
        {"window_length": 256, "cutoff_db": -250},
        {"window_length": 2048, "cutoff_db": 1},
    ],
)
def test_the_nonsilent_region_can_be_sliced_out(device, options):
    def trim(x):
        begin, length = fn.nonsilent_region(x, **options)
        return begin, length, fn.slice(x, begin, length, axes=[0])

    begins, lengths, trimmed = compute(device, trim, bursts())
    want = [loud_region(x, **options) for x in bursts()]
    assert_same([*begins, *lengths], scalars(*np.transpose(want).ravel(), dtype=np.int32))
    assert_same(trimmed, [x[begin : begin + length] for x, (begin, length) in zip(bursts(), want, strict=True)])


@slow
def test_the_power_of_integers_is_in_their_own_unit():
    x = np.pad(np.full(10, 100, np.int16), (40, 50))
    options = {"window_length": 10, "reference_power": 10_000, "cutoff_db": -3.5}
    assert compute("cpu", lambda x: tuple(fn.nonsilent_region(x, **options)), [x]) == ([35], [20])


def checked(graph, shape=(64,), dtype=np.float32, layout=""):
    pipeline = Pipeline(1)
    pipeline.set_outputs(graph(types.Constant(np.zeros(shape, dtype), layout=layout)))
    return CheckedGraph(pipeline.to_dict())


@pytest.mark.parametrize(
    ("graph", "given", "message"),
    [
        (lambda x: fn.spectrogram(x, nfft=256), {}, "'nfft' is 256, but must be at least 'window_length'"),
        (lambda x: fn.spectrogram(x, window_fn=[1, 1]), {}, "'window_fn' has 2 values"),
        (lambda x: fn.spectrogram(x, center_windows=False), {}, "window of 512 does not fit a signal of 64"),
        (fn.spectrogram, {"shape": (64, 2)}, "one channel. Decode it with downmix=True"),
        (fn.spectrogram, {"shape": (0,)}, "the signal is empty"),
        (fn.spectrogram, {"dtype": np.int16}, "int16, and must be float32"),
        (fn.mel_filter_bank, {"shape": (4, 4), "layout": "HW"}, "no axis 'f'"),
        (fn.mel_filter_bank, {"shape": (1, 4)}, "1 frequencies"),
        (lambda x: fn.mel_filter_bank(x, sample_rate=8000, freq_high=8000), {}, "at most half of 'sample_rate'"),
        (lambda x: fn.mfcc(x, dct_type=1, normalize=True), {}, "type 1 cannot be normalised"),
        (lambda x: fn.mfcc(x, axis=1), {}, "gives the axis 1"),
        (lambda x: fn.to_decibels(x, multiplier=0), {}, "'multiplier' must not be 0"),
        (lambda x: fn.audio_resample(x, in_rate=8000), {}, "both 'in_rate' and 'out_rate'"),
        (lambda x: fn.audio_resample(x, scale=2, out_length=3), {}, "exclude each other"),
        (lambda x: fn.audio_resample(x, in_rate=0, out_rate=1), {}, "'in_rate' must be above 0"),
        (lambda x: fn.audio_resample(x, out_length=3), {"shape": (0,)}, "an empty signal cannot give 3"),
        (lambda x: fn.nonsilent_region(x)[0], {"shape": (64, 2)}, "one channel"),
        (lambda x: fn.decoders.audio(x)[0], {}, "needs the bytes of files"),
    ],
)
def test_a_graph_that_cannot_work_is_refused(graph, given, message):
    with pytest.raises(ArgumentError, match=message):
        checked(graph, **given)


def test_the_graph_shows_the_shape_of_features():
    def graph(x):
        return fn.mfcc(fn.mel_filter_bank(fn.spectrogram(fn.audio_resample(x, scale=0.5)), nfilter=40))

    assert [(out["shape"], out["layout"]) for out in checked(graph, (2048,)).describe_outputs()] == [([20, 5], "ft")]


def test_a_signal_that_is_too_short_is_named():
    with pytest.raises(DataError, match=r"sample 1 .* does not fit a signal of 100"):
        compute("cpu", lambda x: fn.spectrogram(x, center_windows=False), signals(600, 100))


def unfiltered(functions):
    return {"antialias": False} if functions is fn else {}


@pytest.mark.dali
@pytest.mark.parametrize(
    ("graph", "share"),
    [
        (lambda fn, x: fn.spectrogram(x, nfft=400, window_length=321, window_step=160), 1e-5),
        (lambda fn, x: fn.mel_filter_bank(fn.spectrogram(x), nfilter=80, sample_rate=16000.0), 1e-4),
        (lambda fn, x: fn.mel_filter_bank(fn.spectrogram(x, window_length=64), freq_low=50.0), 1e-4),
        (lambda fn, x: fn.mfcc(fn.spectrogram(x), dct_type=3, normalize=True, lifter=-3.0), 1e-5),
        (lambda fn, x: fn.power_spectrum(x, nfft=2048, power=1), 1e-5),
        # DALI adds up its positions in single precision, where only those of the first two are exact.
        (lambda fn, x: fn.audio_resample(x, in_rate=11.0, out_rate=16.0), 1e-5),
        (lambda fn, x: fn.audio_resample(x, in_rate=345.0, out_rate=128.0, quality=77.0, **unfiltered(fn)), 1e-5),
        (lambda fn, x: fn.audio_resample(x, scale=1.1, quality=0.0), 5e-3),
        (lambda fn, x: fn.stack(*fn.nonsilent_region(x, window_length=64, cutoff_db=-30.0)), 0),
        (lambda fn, x: fn.stack(*fn.nonsilent_region(x, reference_power=0.1)), 0),
    ],
)
def test_against_dali(graph, share):
    from nvidia import dali

    samples = bursts()[:5]
    with dali.Pipeline(len(samples), 1, None) as pipeline:
        pipeline.set_outputs(graph(dali.fn, dali.fn.external_source(lambda: samples)))
    wanted = [np.array(sample) for sample in pipeline.run()[0]]
    for got, want in zip(compute("cpu", lambda x: graph(fn, x), samples), wanted, strict=True):
        assert_same([got], [want], atol=share * np.abs(want).max())
