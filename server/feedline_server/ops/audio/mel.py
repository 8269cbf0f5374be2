"""mel_filter_bank and mfcc"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.ops.audio.projection import Projection
from feedline_server.ops.common.axes import numbered_axes

_MOST = 2**31 - 1
# Slaney's scale is linear up to this frequency, which is so many mels, and then has 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_A_MEL = 1000.0, 15.0, np.log(6.4) / 27


@operator("mel_filter_bank")
class MelFilterBank(Projection):
    """Add up a spectrogram's frequencies under triangles whose corners are evenly spaced on the mel scale."""

    data = Input("Spectrograms, as float32. Frequency is the axis 'f' or, without a layout, the last but one.")
    result = Output("The same, with `nfilter` bands in place of the frequencies.")

    nfilter: int = Arg("int", "The number of bands.", 128, minimum=1, maximum=_MOST)
    sample_rate: float = Arg("float", "The rate of the signal, in Hz.", 44100.0, minimum=0)
    freq_low: float = Arg("float", "Where the first triangle starts, in Hz.", 0.0, minimum=0)
    freq_high: float = Arg("float", "Where the last one ends, in Hz. 0 stands for half of `sample_rate`.", 0.0)
    mel_formula: str = Arg(
        "str",
        "`slaney` is linear below 1 kHz and logarithmic above. `htk` is `2595 * log10(1 + f / 700)`.",
        "slaney",
        choices=["slaney", "htk"],
    )
    normalize: bool = Arg("bool", "Give each triangle an area of 1, and not a height of 1.", True)

    def check(self) -> None:
        if not self.freq_low < self._highest <= self.sample_rate / 2:
            raise ArgumentError(
                f"the bands would reach from {self.freq_low:g} to {self._highest:g} Hz, but 'freq_low' must be below "
                f"'freq_high', and that at most half of 'sample_rate', which is {self.sample_rate:g}."
            )

    def axis_of(self, ndim: int, layout: str) -> int:
        if layout and "f" not in layout:
            raise ArgumentError(
                f"the input's layout is {layout!r}, which has no axis 'f'. Name it with fn.reshape(layout=...)."
            )
        return layout.index("f") if layout else max(ndim - 2, 0)

    def results_from(self, extents: np.ndarray) -> np.ndarray:
        refuse_rows(extents < 2, lambda row: f"the input has {extents[row]:.0f} frequencies, and needs at least 2.")
        return np.full_like(extents, self.nfilter)

    def matrix(self, extent: int) -> np.ndarray:
        first, last = self._in_mels(np.array([self.freq_low, self._highest]))
        corners = self._in_hertz(np.linspace(first, last, self.nfilter + 2))
        low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
        hertz = np.linspace(0, self.sample_rate / 2, extent)
        with np.errstate(divide="ignore", invalid="ignore"):  # corners may be too close to tell apart
            heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
            return np.where(heights > 0, heights * (2 / (high - low) if self.normalize else 1), 0)

    @property
    def _highest(self) -> float:
        return self.freq_high if self.freq_high > 0 else self.sample_rate / 2

    def _in_mels(self, hertz: np.ndarray) -> np.ndarray:
        if self.mel_formula == "htk":
            return 2595 * np.log10(1 + hertz / 700)
        return _KNEE_MELS * np.minimum(hertz / _KNEE_HZ, 1) + np.log(np.maximum(hertz / _KNEE_HZ, 1)) / _LOG_A_MEL

    def _in_hertz(self, mels: np.ndarray) -> np.ndarray:
        if self.mel_formula == "htk":
            return 700 * (10 ** (mels / 2595) - 1)
        return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_A_MEL))


@operator("mfcc")
class Mfcc(Projection):
    """Give the first coefficients of a cosine transform. Of mel bands in decibels, those are the mel cepstrum.

    The transform is half of SciPy's `dct` or, with `normalize`, its orthonormal form.
    """

    data = Input("Mel spectrograms, as float32.")
    result = Output("The same, with the coefficients in place of the bands.")

    n_mfcc: int = Arg("int", "How many to keep. There are never more than bands.", 20, minimum=1, maximum=_MOST)
    dct_type: int = Arg("int", "The type of the transform.", 2, minimum=1, maximum=4)
    normalize: bool = Arg("bool", "Make the transform orthonormal. Not for type 1.", False)
    axis: int = Arg("int", "The axis of the bands.", 0)
    lifter: float = Arg(
        "float", "Unless it is 0, coefficient `k` is multiplied by `1 + lifter / 2 * sin(pi * (k + 1) / lifter)`.", 0.0
    )

    def check(self) -> None:
        if self.normalize and self.dct_type == 1:
            raise ArgumentError("a transform of type 1 cannot be normalised. Leave out 'normalize' or 'dct_type'.")

    def axis_of(self, ndim: int, layout: str) -> int:
        return numbered_axes([self.axis], ndim, "axis")[0]

    def results_from(self, extents: np.ndarray) -> np.ndarray:
        least = 2 if self.dct_type == 1 else 1
        refuse_rows(extents < least, lambda row: f"the input has {extents[row]:.0f} bands, and needs at least {least}.")
        return np.minimum(extents, self.n_mfcc)

    def matrix(self, extent: int) -> np.ndarray:
        kind, bands, results = self.dct_type, np.arange(extent), np.arange(min(extent, self.n_mfcc))[:, None]
        angles = np.pi * (bands + 0.5 * (kind in (2, 4))) * (results + 0.5 * (kind in (3, 4)))
        weights = np.cos(angles / (extent - (kind == 1)))
        share = np.sqrt(0.5) if self.normalize else 0.5
        if kind == 1:
            weights[:, [0, -1]] *= share
        elif kind == 3:
            weights[:, 0] *= share
        elif kind == 2 and self.normalize:
            weights[0] *= share
        if self.normalize:
            weights *= np.sqrt(2 / extent)
        if lifter := float(np.float32(self.lifter)):
            weights *= 1 + lifter / 2 * np.sin(np.pi * (results + 1) / lifter)
        return weights
