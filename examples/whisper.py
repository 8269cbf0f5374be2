"""Whisper's features and tokens, in batches of clips of like length, read from a Feedline service.

feedline serve --data-root DIR              # DIR holds the manifest, its clips and a model's tokenizer.json
python examples/whisper.py train.jsonl tokenizer.json

Each line of the manifest is like {"audio_filepath": "clips/1.flac", "duration": 4.2, "text": "Good morning."}.

The features are those of transformers' WhisperFeatureExtractor, which fills each clip with silence up to 30 s. Here
they end after the batch's longest clip. For an encoder that takes only all 3,000 frames, pass --full.
"""

import argparse

import numpy as np

import feedline
from feedline import DataNode, fn, pipeline_def

RATE, WINDOW, STEP, LONGEST = 16000, 400, 160, 30 * 16000
MOST_TOKENS = 448


def log_mel(audio: DataNode, bands: int) -> DataNode:
    hann = np.hanning(WINDOW + 1)[:-1].tolist()
    power = fn.spectrogram(audio, window_length=WINDOW, window_step=STEP, window_fn=hann)[:, :-1]
    mel = fn.mel_filter_bank(power, sample_rate=RATE, nfilter=bands)
    decibels = fn.to_decibels(mel, reference=1.0, cutoff_db=-100.0)
    return feedline.math.max(decibels, fn.reductions.max(decibels) - 80.0) / 40.0 + 1.0


@pipeline_def(seed=7, output_names=["features", "frames", "tokens", "token_mask"])
def whisper_input(
    manifest: str, tokenizer: str, group_size: int, bands: int = 80, full: bool = False
) -> tuple[DataNode, ...]:
    files, text = fn.readers.table(
        path=manifest, data_column="audio_filepath", text_columns="text", group_by="duration", group_size=group_size
    )
    audio, _ = fn.decoders.audio(files, downmix=True, sample_rate=RATE)
    length = feedline.math.min(audio.shape()[0], LONGEST)
    # With a window of silence after it, a clip has every frame that it has among 30 s of silence.
    end = LONGEST if full else feedline.math.min(length + WINDOW, LONGEST)
    audio = fn.pad(fn.slice(audio, shape=end, axes=[0], out_of_bounds_policy="pad"), align=STEP)
    tokens, token_mask = fn.tokenize(text, tokenizer=tokenizer, max_length=MOST_TOKENS)
    return log_mel(audio, bands), (length + STEP - 1) // STEP, tokens, token_mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", help="relative to the worker's data root")
    parser.add_argument("tokenizer", help="likewise")
    parser.add_argument("--control", help="the service's address, if it is not the default")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--ranks", type=int, default=1, help="how many train together, so that a step is one group")
    parser.add_argument("--bands", type=int, default=80, help="128 for large-v3")
    parser.add_argument("--full", action="store_true", help="give 30 s for every clip")
    options = parser.parse_args()

    client, size = feedline.connect(options.control), options.batch_size
    arguments = options.manifest, options.tokenizer, size * options.ranks, options.bands, options.full
    client.register("whisper", whisper_input(*arguments, batch_size=size))
    with client.loader("whisper") as loader:
        for epoch in range(options.epochs):
            clips = speech = padded = words = 0
            for batch in loader:
                features, frames, _, token_mask = batch  # [clip, band, time], and each clip's frames before the silence
                clips += int(batch.mask.sum())
                speech += int(frames[batch.mask].sum())
                padded += int(batch.mask.sum()) * features.shape[2]
                words += int(token_mask[batch.mask].sum())
            print(f"epoch {epoch}: {clips} clips, {words} tokens, {1 - speech / padded:.0%} padding")


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
