import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from tests.harness.service import Service, contents
from tests.support import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/speech.py"
# Each clip is silence, a low tone, a high tone as long, and silence. The tones lie at the peaks of these mel bands.
TONES = {13: 521.0, 56: 3260.0}
CLIPS = {"0.wav": (44100, 2, 1.0), "1.flac": (16000, 1, 1.6), "2.ogg": (22050, 1, 2.2), "3.wav": (8000, 1, 2.8)}
FRAMES = np.array([100 * seconds for *_, seconds in CLIPS.values()])
# What trimming leaves of the silence: nearly a window of 2,048 values at each end.
MARGIN = 25


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech") / "clips"
    folder.mkdir()
    for name, (rate, channels, seconds) in CLIPS.items():
        time = np.arange(int(rate * seconds / 2)) / rate
        sound = np.pad(np.concatenate([0.4 * np.sin(2 * np.pi * hertz * time) for hertz in TONES.values()]), rate)
        soundfile.write(folder / name, np.stack([sound] * channels, axis=1), rate)
    with Service(folder.parent) as running:
        running.add_worker()
        yield running


def loader_of(service, name, **options):
    service.client.register(name, runpy.run_path(str(EXAMPLE))["speech_input"]("clips", batch_size=4, **options))
    # With cold caches, the first batch compiles some twenty loops.
    return service.client.loader(name, zero_copy=False, timeout=240)


def test_the_features_show_the_tones_without_the_silence(speech):
    with loader_of(speech, "plain", training=False) as loader:
        ((features, lengths, _),) = loader
    np.testing.assert_allclose(lengths, FRAMES + MARGIN, atol=4)
    assert features.shape == (4, 80, -(-lengths.max() // 8) * 8)
    for clip, length in zip(features, lengths, strict=True):
        assert not clip[:, length:].any()
        np.testing.assert_allclose(clip[:, :length].mean(axis=1), 0, atol=1e-3)
        np.testing.assert_allclose(clip[list(TONES), :length].std(axis=1), 1, atol=1e-3)
        first, second = clip[:, 18 : length // 2 - 5], clip[:, length // 2 + 5 : length - 18]
        low, high = TONES
        assert first[low].min() > second[low].max() and second[high].min() > first[high].max()


def test_training_varies_the_speed_and_the_masks_but_repeats_an_epoch(speech):
    speeds, bands, stretches = [], [], []
    with loader_of(speech, "varied") as loader:
        first = contents(loader)
        for batch in (batch for _ in range(10) for batch in loader):
            features, lengths, _ = batch
            speeds += list((lengths - MARGIN) / FRAMES[batch.indices])
            blanks = [clip[:, :length] == 0 for clip, length in zip(features, lengths, strict=True)]
            bands += [blank.all(axis=1).mean() for blank in blanks]
            stretches += [blank.all(axis=0).mean() for blank in blanks]
        loader.set_epoch(0)
        assert contents(loader) == first
    assert 0.82 < min(speeds) < 0.9 and 1.1 < max(speeds) < 1.18
    assert 0.12 < np.mean(bands) < 0.26 and 0.03 < np.mean(stretches) < 0.07


def test_the_example_runs(speech):
    command = [sys.executable, EXAMPLE, "clips", "--control", speech.url, "--batch-size", "3"]
    epochs = re.findall(r"epoch \d: 4 clips, (\S+) s of speech", subprocess.check_output(command, text=True))
    assert len(epochs) == 2 and all(7.4 < float(seconds) < 9.9 for seconds in epochs)
