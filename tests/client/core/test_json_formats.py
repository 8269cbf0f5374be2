"""Format 1 resamples sound without a filter. A graph in it keeps its samples and the hashes that it is known by."""

import json

import numpy as np
import pytest

from feedline import Pipeline, fn
from feedline.errors import ArgumentError
from feedline.plugin._origin import stable_name
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import DATA

FOLDER = DATA / "stored" / "sound-1"
STORED, RESULTS = (json.loads((FOLDER / name).read_text()) for name in ("pipeline.json", "results.json"))
UNSTATED = {key: value for key, value in STORED.items() if key != "format"}


def authored(decoder=True, resampler=True):
    """The stored graph, with these values of `antialias`."""
    files, _ = fn.readers.file(files=["noise.wav"])
    whole = fn.decoders.audio(files, downmix=True)[0]
    pipeline = Pipeline(1, seed=3, prefetch_queue_depth=2)
    pipeline.set_outputs(
        fn.decoders.audio(files, downmix=True, sample_rate=22050, antialias=decoder)[0],
        fn.audio_resample(whole, scale=fn.random.uniform(range=[0.2, 0.4]), antialias=resampler),
        fn.audio_resample(whole[:20], scale=1.5, antialias=resampler),
    )
    return pipeline


def loaded(document):
    return Pipeline.deserialize(json.dumps(document))


def fingerprint(document):
    return CheckedGraph(document).document.fingerprint()


def filtered(document):
    """Of each node that resamples, after the graph has been through the registry."""
    nodes = CheckedGraph(CheckedGraph(document).document.to_json()).document.nodes
    return [n.args.get("antialias", True) for n in nodes if n.op == "audio_resample" or "sample_rate" in n.args]


def test_a_stored_graph_keeps_its_hashes_and_antialias_false_gives_it_again():
    assert CheckedGraph(STORED).document.to_json() == STORED
    for pipeline in (loaded(STORED), loaded(STORED)._with(num_threads=1), authored(False, False)):
        assert filtered(pipeline.to_dict()) == [False] * 3
        assert (fingerprint(pipeline.to_dict()), stable_name(pipeline)) == (RESULTS["fingerprint"], RESULTS["name"])


def test_new_graphs_and_json_without_a_format_filter_and_are_other_graphs():
    documents = [authored().to_dict(), UNSTATED, loaded(UNSTATED).to_dict(), STORED | {"format": 2}]
    assert [filtered(document) for document in documents] == [[True] * 3] * 4
    assert len(set(map(fingerprint, documents)) - {RESULTS["fingerprint"]}) == 1
    assert RESULTS["fingerprint"] not in map(fingerprint, documents)


def test_each_node_keeps_its_own_choice():
    assert filtered(authored(False, True).to_dict()) == [False, True, True]
    assert filtered(authored(True, False).to_dict()) == [True, False, False]
    nodes = [
        n | {"args": n["args"] | {"antialias": True}} if n["op"] == "audio_resample" else n for n in STORED["nodes"]
    ]
    assert filtered(STORED | {"nodes": nodes}) == [False, True, True]


def test_a_graph_that_does_not_resample_stays_in_format_1():
    pipeline = Pipeline(1)
    pipeline.set_outputs(*fn.decoders.audio(fn.readers.file(files=["noise.wav"])[0]))
    document = pipeline.to_dict()
    assert document["format"] == 1 and CheckedGraph(document | {"format": 2}).document.to_json() == document


@pytest.mark.parametrize("nodes", [None, [3], [{"op": ["audio_resample"]}], [{"op": "audio_resample", "args": 3}]])
def test_nodes_that_make_no_sense_are_left_for_the_checks(nodes):
    with pytest.raises(ArgumentError, match="nodes"):
        CheckedGraph(loaded(UNSTATED | {"nodes": nodes}).to_dict())


@pytest.mark.slow
def test_a_stored_graph_gives_its_samples(monkeypatch):
    monkeypatch.chdir(FOLDER)
    assert [output.at(0).tolist() for output in loaded(STORED).run()] == RESULTS["outputs"]
    same = [output.at(0).tolist() == want for output, want in zip(authored().run(), RESULTS["outputs"], strict=True)]
    assert same == [False, False, True]


@pytest.mark.dali
def test_a_pipeline_from_dali_gives_dalis_samples(monkeypatch):
    from nvidia import dali

    monkeypatch.chdir(FOLDER)
    with dali.Pipeline(1, 1, None) as theirs:
        files, _ = dali.fn.readers.file(files=["noise.wav"])
        audio, _ = dali.fn.decoders.audio(files, sample_rate=16000.0)
        theirs.set_outputs(audio, dali.fn.audio_resample(audio, scale=0.5))
    ours = Pipeline.deserialize(theirs.serialize())
    assert filtered(ours.to_dict()) == [False, False]
    for got, want in zip(ours.run(), theirs.run(), strict=True):
        np.testing.assert_allclose(got.at(0), want.at(0), atol=1e-5)
