"""Times the front end of examples/speech.py through the service, beside DALI.

It reads generated clips like LibriSpeech's: FLAC at 16 kHz and 16 bits, 12 seconds on average, with silence at both
ends, and about half the size of their raw values. race.py says how they are timed. Feedline resamples with
antialias=False, so that both do the same work.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from race import Race, Settings, parser_for

RATE = 16000
# So that the end of an epoch is as rare as in training.
_LEAST_EPOCH = 20_000


def write_clips(folder: Path, count: int, longest: float) -> list[str]:
    """A voice's harmonics and a hiss, both in bursts as long as syllables."""
    random, names = np.random.default_rng(0), [str(folder / f"{number:04}.flac") for number in range(count)]
    for name in names:
        time = np.arange(int(RATE * longest * (1 - 0.9 * random.random() ** 2.5))) / RATE
        phase = 2 * np.pi * random.uniform(90, 220) * (time + 0.02 * np.sin(2 * np.pi * 0.7 * time))
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 9))
        syllables = np.sin(np.pi * random.uniform(3, 5) * time) ** 2
        quiet = np.minimum(time, time[-1] - time) < 0.02 * longest
        sound = 0.1 * (voice + random.normal(0, 0.05, len(time))) * syllables + random.normal(0, 3e-4, len(time))
        soundfile.write(name, np.where(quiet, 0, sound), RATE, subtype="PCM_16")
    return names


def front_end(files: list[str], batch_size: int, antialias: bool, package: Any, settings: Settings) -> Any:
    fn, on_gpu = package.fn, settings.hardware_load is not None
    resampling = {"antialias": antialias} if package.__name__ == "feedline" else {}

    @package.pipeline_def(batch_size=batch_size, **settings.for_pipeline())
    def graph() -> Any:
        clips, labels = fn.readers.file(files=files, random_shuffle=True, dont_use_mmap=not settings.mmap)
        rate = RATE * fn.random.uniform(range=[0.85, 1.15])
        audio, _ = fn.decoders.audio(clips, downmix=True, sample_rate=rate, **resampling)
        begin, length = fn.nonsilent_region(audio, cutoff_db=-60.0)
        audio = fn.preemphasis_filter(fn.slice(audio.gpu() if on_gpu else audio, begin, length, axes=[0]))
        features = fn.spectrogram(audio, nfft=512, window_length=RATE // 50, window_step=RATE // 100)
        features = fn.mel_filter_bank(features, sample_rate=RATE, nfilter=80)
        features = fn.normalize(fn.to_decibels(features, reference=1.0, cutoff_db=-100.0), axis_names="t")
        for axis, widest in (("f", 0.2), ("t", 0.05)):
            widths = fn.random.uniform(range=[0.0, widest], shape=[2])
            starts = fn.random.uniform(range=[0.0, 1.0], shape=[2]) * (1.0 - widths)
            features = fn.erase(features, anchor=starts, shape=widths, axis_names=axis, normalized=True)
        return fn.pad(features, axis_names="t", align=8), features.shape()[1], labels

    return graph()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, batch_size=32, seconds=4)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--clips", type=int, default=128, help="how many to generate")
    parser.add_argument("--longest", type=float, default=16.5, help="the longest clip, in seconds")
    parser.add_argument("--antialias", action="store_true", help="give Feedline its default filter, which DALI lacks")
    options = parser.parse_args(arguments)

    on_gpu = options.device == "gpu"
    race = Race(parser, options, on_gpu)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        files = write_clips(folder, options.clips, options.longest) * -(-_LEAST_EPOCH // options.clips)
        graph = partial(front_end, files, options.batch_size, options.antialias)
        with race.served(graph, folder, ["cuda"] * on_gpu + ["shm", "tcp"]) as contenders:
            race.run(graph, contenders, "clips")


if __name__ == "__main__":
    main()
