"""The front end of a speech recogniser such as Jasper or RNN-T, read from a Feedline service.

feedline serve --data-root DIR              # DIR/clips holds WAV, FLAC, MP3 or other sound files, in folders or not
python examples/speech.py clips
"""

import argparse

import feedline
from feedline import DataNode, fn, pipeline_def

RATE, BANDS = 16000, 80
MASKS = 2  # on each axis


def spec_augment(features: DataNode) -> DataNode:
    """Blank some bands and some stretches of time. Normalised features have the mean 0."""
    for axis, widest in (("f", 0.2), ("t", 0.05)):
        widths = fn.random.uniform(range=[0.0, widest], shape=[MASKS])
        starts = fn.random.uniform(range=[0.0, 1.0], shape=[MASKS]) * (1.0 - widths)
        features = fn.erase(features, anchor=starts, shape=widths, axis_names=axis, normalized=True)
    return features


@pipeline_def(seed=7, output_names=["features", "lengths", "labels"])
def speech_input(folder: str, training: bool = True) -> tuple[DataNode, DataNode, DataNode]:
    files, labels = fn.readers.file(file_root=folder, random_shuffle=training)
    # Resampled to one rate and then taken for another, speech is slower or faster.
    rate = RATE * fn.random.uniform(range=[0.85, 1.15]) if training else RATE
    audio, _ = fn.decoders.audio(files, downmix=True, sample_rate=rate)
    begin, length = fn.nonsilent_region(audio, cutoff_db=-60.0)
    audio = fn.preemphasis_filter(fn.slice(audio, begin, length, axes=[0]))

    features = fn.spectrogram(audio, nfft=512, window_length=RATE // 50, window_step=RATE // 100)
    features = fn.mel_filter_bank(features, sample_rate=RATE, nfilter=BANDS)
    features = fn.to_decibels(features, reference=1.0, cutoff_db=-100.0)
    features = fn.normalize(features, axis_names="t")
    if training:
        features = spec_augment(features)
    return fn.pad(features, axis_names="t", align=8), features.shape()[1], labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="the clips, relative to the worker's data root")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()

    client = feedline.connect(options.control)
    client.register("speech", speech_input(options.folder, batch_size=options.batch_size))
    with client.loader("speech") as loader:
        for epoch in range(options.epochs):
            clips = frames = padded = 0
            for batch in loader:
                # A model would take these, and look up each transcript by `batch.indices` or by the label.
                features, lengths, _ = batch  # [clip, band, time], and each clip's frames before the padding
                clips += int(batch.mask.sum())
                frames += int(lengths[batch.mask].sum())
                padded += int(batch.mask.sum()) * features.shape[2]
            print(f"epoch {epoch}: {clips} clips, {frames / 100:,.1f} s of speech, {1 - frames / padded:.0%} padding")
        stats = loader.stats()
    print(f"{stats['samples_per_second']:,.0f} clips/s over {stats['transport']}")


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
