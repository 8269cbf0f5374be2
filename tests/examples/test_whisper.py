import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from tests.harness.service import Service
from tests.support import ROOT

EXAMPLE = ROOT / "examples/whisper.py"
WORDS = ["[PAD]", "good", "morning", "señor"]
# A thousandth of a second, a whole number of frames, nearly and exactly 30 s, and more.
ODD_LENGTHS = [16, 16000, 479_900, 480_000, 500_001]
LENGTHS = [*np.linspace(16_001, 96_000, 60).astype(int).tolist(), *ODD_LENGTHS]


def text_of(number):
    return " ".join(WORDS[1 + each % 3] for each in range(number % 5 + 1))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    root, random, lines = tmp_path_factory.mktemp("whisper"), np.random.default_rng(0), []
    for number, length in enumerate(LENGTHS):
        time = np.arange(length) / 16000
        # Loudest at its end, which a frame beyond the clip then decides.
        sound = (0.5 * np.sin(2 * np.pi * 200 * time * (1 + time)) + random.normal(0, 0.02, length)) * time / time[-1]
        soundfile.write(root / (name := f"{number}.{'flac' if number % 2 else 'wav'}"), sound * (number != 7), 16000)
        lines.append(json.dumps({"audio_filepath": name, "duration": length / 16000, "text": text_of(number)}))
    (root / "uniform.jsonl").write_text("\n".join(lines[:60]))
    (root / "odd.jsonl").write_text("\n".join(lines[:8] + lines[60:]))
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(root / "tokenizer.json"))
    with Service(root) as running:
        running.add_worker()
        yield running, root


@pytest.mark.torchvision
@pytest.mark.parametrize(("full", "bands"), [(False, 80), (True, 80), (False, 128)])
def test_the_features_are_the_extractors(speech, full, bands):
    from transformers import WhisperFeatureExtractor

    (service, root), extract = speech, WhisperFeatureExtractor(feature_size=bands)
    define = runpy.run_path(str(EXAMPLE))["whisper_input"]
    service.client.register("odd", define("odd.jsonl", "tokenizer.json", 2, bands, full, batch_size=2))
    seen = []
    # With cold caches, the first batch compiles many loops.
    with service.client.loader("odd", timeout=240) as loader:
        for batch in loader:
            for name, features, frames, tokens, mask in zip(loader.sample_names(batch.indices), *batch, strict=True):
                seen.append(number := int(name.split(".")[0]))
                sound, _ = soundfile.read(root / name, dtype="float32")
                want = extract(sound, sampling_rate=16000, return_attention_mask=True)
                whole, given = want["input_features"][0], features.shape[1]
                np.testing.assert_allclose(features, whole[:, :given], atol=1e-4)
                assert given == 3000 if full else (whole[:, given:] == whole.min()).all()
                assert frames == want["attention_mask"].sum()
                assert " ".join(WORDS[token] for token in tokens[mask > 0]) == text_of(number)
    assert sorted(seen) == [*range(8), *range(60, 65)]


@pytest.mark.slow
def test_the_example_runs_with_little_padding(speech):
    command = [sys.executable, EXAMPLE, "uniform.jsonl", "tokenizer.json", "--control", speech[0].url]
    printed = subprocess.check_output([*command, "--batch-size", "4"], text=True)
    epochs = re.findall(r"epoch \d: 60 clips, 180 tokens, (\d+)% padding", printed)
    assert len(epochs) == 2 and all(int(padding) < 10 for padding in epochs)
