import json
import random

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.data.formats.nemo_manifest import read_manifest
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.server.ops.readers.formats.written import damaged, read, texts, write_manifest, write_sound
from tests.support import assert_same, pipeline_of


def test_any_part_of_a_file_is_those_frames(tmp_path):
    draw, entries, wanted = random.Random(0), [], []
    sounds = {name: write_sound(tmp_path / name, 8000 + len(name), 2) for name in ("a.wav", "b.flac")}
    for number in range(40):
        name, offset, duration = (
            draw.choice(list(sounds)),
            *(draw.choice([None, draw.uniform(0.01, 0.9)]) for _ in "od"),
        )
        entries.append({"audio_filepath": name, "offset": offset, "duration": duration, "text": "é" * (number % 3)})
        wanted.append(sounds[name][int((offset or 0) * 8000) :][: duration and int(duration * 8000)])
    arguments = {"manifest_filepaths": write_manifest(tmp_path / "m.json", entries), "downmix": False}
    audio, rates, text = read(lambda fn: fn.readers.nemo_asr(**arguments, dtype=types.INT16), 40)
    assert_same(audio, wanted)
    assert texts(text) == [entry["text"] for entry in entries] and np.array(rates).tolist() == [8000] * 40


def test_only_its_part_of_a_long_wav_file_is_read(tmp_path):
    write_sound(tmp_path / "a.wav", 800_000)
    path = write_manifest(tmp_path / "m.json", [{"audio_filepath": "a.wav", "offset": 50, "duration": 2}])
    graph = CheckedGraph(pipeline_of(fn.readers.nemo_asr(manifest_filepaths=path)[0], 1).to_dict())
    assert list_dataset(graph, Roots())[0].sizes.tolist() == [32_000]


def test_it_mixes_and_resamples_as_the_decoder_does(tmp_path):
    write_sound(tmp_path / "a.wav", 900, 2)
    path = write_manifest(tmp_path / "m.json", [{"audio_filepath": str(tmp_path / "a.wav")}])
    arguments = {"sample_rate": 11025, "quality": 20, "downmix": True}
    (got,) = read(lambda fn: fn.readers.nemo_asr(manifest_filepaths=path, **arguments)[0], 1)
    assert_same(
        got, read(lambda fn: fn.decoders.audio(fn.readers.file(files=f"{tmp_path}/a.wav")[0], **arguments), 1)[0]
    )


def test_durations_filter_a_manifest_however_it_was_saved(tmp_path, caplog):
    write_sound(tmp_path / "a.wav", 8000)
    lines = [json.dumps({"audio_filepath": "a.wav", "duration": one}) for one in (0.1, 0.25, None, 0.5, 1)]
    (tmp_path / "m.json").write_text("\r\n \r\n".join(lines), "utf-8-sig")
    arguments = {"manifest_filepaths": str(tmp_path / "m.json"), "read_sample_rate": False, "read_text": False}
    audio, places = read(
        lambda fn: fn.nemo_asr_reader(**arguments, read_idxs=True, min_duration=0.2, max_duration=0.5), 3
    )
    assert [(len(one), *place) for one, place in zip(audio, places, strict=True)] == [(2000, 0), (4000, 1), (2000, 0)]
    assert "without a 'duration', such as" in caplog.text and "m.json, line 5" in caplog.text
    with pytest.raises(feedline.DataError, match="leave out all 5 entries"):
        read(lambda fn: fn.readers.nemo_asr(**arguments, min_duration=2), 1)


def test_filters_choose_entries_and_a_table_follows(tmp_path):
    write_sound(tmp_path / "a.wav", 800)
    sound = {"audio_filepath": "a.wav", "duration": 0.05}
    entries = [{"lang": "de", "duration": "?"}, sound | {"lang": "en", "text": "yes"}, sound, sound | {"lang": "en"}]
    (path := tmp_path / "m.json").write_text(
        "".join(json.dumps(one | {"n": n}) + "\n" for n, one in enumerate(entries))
    )

    def run(filters):
        pipeline = feedline.Pipeline(2)
        _, _, texts = feedline.fn.readers.nemo_asr(manifest_filepaths=str(path), filters=filters)
        pipeline.set_outputs(texts, feedline.fn.readers.table(path=path, label_columns="n"))
        return [[sample.tolist() for sample in output] for output in pipeline.run()]

    assert run([("lang", "==", "en")]) == [[list(b"yes"), []], [[1], [3]]]
    for filters, message in [([("language", "==", "en")], "no column 'language'"), ([("n", ">", 3)], "none of the 4")]:
        with pytest.raises(feedline.DataError, match=message):
            run(filters)


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"audio_filepath": "a.wav",', "m.json, line 2: .* is not a whole JSON object"),
        ('{"audio": "a.wav"}', "m.json, line 2: it has no path under 'audio_filepath'"),
        ('{"audio_filepath": "a.wav", "duration": "1,5"}', "m.json, line 2: 'duration' must be a number"),
        ('{"audio_filepath": "a.wav", "text": 4}', "m.json, line 2: 'text' must be Unicode text"),
        ('{"audio_filepath": "b.wav"}', "m.json, line 2: cannot read .*b.wav"),
        ('{"audio_filepath": "a.wav", "offset": 1e300}', r"sample 1 \(.*a.wav from .*nothing of the file's 0.1 s"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, line, message):
    write_sound(tmp_path / "a.wav", 800)
    (tmp_path / "m.json").write_text('{"audio_filepath": "a.wav", "offset": 0}\n' + line)
    with pytest.raises(feedline.DataError, match=message):
        read(lambda fn: fn.readers.nemo_asr(manifest_filepaths=str(tmp_path / "m.json")), 2)


def test_any_damage_of_a_manifest_is_read_or_refused_with_its_line(tmp_path):
    refused = 0
    for wrong in damaged(b'{"audio_filepath": "/a.wav", "offset": 1.5, "duration": 2e0, "text": "\\u00e9"}\n', 400):
        (tmp_path / "m.json").write_bytes(wrong)
        try:
            assert all(one.path for one in read_manifest(Roots(), str(tmp_path / "m.json"), True))
        except feedline.DataError as error:
            assert "m.json, line " in str(error)
            refused += 1
    assert 100 < refused < 400
