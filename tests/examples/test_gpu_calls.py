"""What each example's batch asks of CUDA, counted on a GPU that does nothing. Each call costs a worker its GIL."""

import ast
import collections
import json
import re

import numpy as np
import pytest
import soundfile

from benchmarks.idle_gpu import Idle, idle_gpu
from feedline._core.order import Rows
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.recipe import photo_files
from tests.examples.datasets import store_scans, store_scenes
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.readers.text.tokenizers_of_tests import word_piece, write_tokenizer
from tests.server.ops.video.videos import write
from tests.support import ROOT, make_dataset

FRAMEWORK = re.compile(r"jax|tensorflow|\btf\b|torch")


def store_photos(root):
    make_dataset(root / "train", 96)


def store_clips(root):
    (root / "clips").mkdir()
    for number in range(4):
        soundfile.write(root / f"clips/{number}.wav", np.sin(np.arange(8000 + 999 * number) / 9), 22050)


def store_transcripts(root):
    store_clips(root)
    rows = [{"audio_filepath": f"clips/{number}.wav", "duration": number + 1, "text": "a dog"} for number in range(4)]
    (root / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_tokenizer(root, word_piece())


def store_pairs(root):
    facts = json.dumps({"original_width": 200, "original_height": 200, "similarity": 0.3}).encode()
    members = {"jpg": photo_files()[0].read_bytes(), "json": facts, "txt": b"a dog"}
    write_tar(root / "pairs.tar", {f"{key}.{ending}": data for key in range(5) for ending, data in members.items()})
    write_tokenizer(root, word_piece())


def store_videos(root):
    write(root, {f"actions/{number % 2}/{number}.mp4": "h264.mp4" for number in range(4)})


# Its pipeline, its data, the pipeline's arguments, and a batch's launches, copies and clearings.
EXAMPLES = {
    "train_pytorch": ("training_input", store_photos, ("train", 32), (7, 3, 1)),
    "train_jax": ("training_input", store_photos, ("train",), (6, 4, 1)),
    "train_tensorflow": ("training_input", store_photos, ("train", 32), (6, 4, 1)),
    "classification": ("classification", store_photos, ("train", 4, 32), (33, 3, 3)),
    "detection": ("training_input", store_scenes, ("scenes.json", "scenes"), (9, 5, 1)),
    "segmentation_3d": ("training_input", lambda root: store_scans(root / "scans"), ("scans", 16, 0.4), (9, 3, 0)),
    "speech": ("speech_input", store_clips, ("clips",), (13, 3, 0)),
    "whisper": ("whisper_input", store_transcripts, ("clips.jsonl", "tokenizer.json", 2), (9, 4, 0)),
    "image_text": ("training_input", store_pairs, ("pairs.tar", "pairs.tar", "tokenizer.json", 32), (6, 6, 1)),
    "action_recognition": ("action_input", store_videos, ("actions", True, 4, 32), (3, 2, 0)),
}


def definition(example, name):
    """From the part of the script that leads up to it, without the import of a framework."""
    path, scope = ROOT / f"examples/{example}.py", {"__name__": example}
    for statement in ast.parse(path.read_text()).body:
        if not FRAMEWORK.search(ast.unparse(statement)):
            exec(compile(ast.Module([statement], []), path, "exec"), scope)
        if name in scope:
            return scope[name]


def counting_gpu(calls):
    def counted(kind, function):
        return lambda *args: (calls.update([kind]), function(*args))[1]

    gpu, idle = idle_gpu(), Idle()
    cupy = gpu._cupy
    cupy.malloc = cupy.hostAlloc = counted("allocations", cupy.malloc)
    cupy.memcpyAsync, cupy.memsetAsync = counted("copies", idle), counted("clearings", idle)
    (launch := counted("launches", idle)).compile = idle
    cupy.RawKernel = lambda *_, **__: launch
    return gpu


@pytest.mark.parametrize(
    "example", [pytest.param(name, marks=[] if name.startswith("train") else pytest.mark.slow) for name in EXAMPLES]
)
def test_a_batch_makes_few_calls_and_allocates_nothing(example, tmp_path):
    name, store, arguments, expected = EXAMPLES[example]
    store(tmp_path)
    graph = CheckedGraph(definition(example, name)(*arguments, batch_size=1).to_dict())
    (listing, *_), calls = list_dataset(graph, Roots([tmp_path])), collections.Counter()
    engine, program = Engine(counting_gpu(calls), threads=1), Program(graph, on_gpu=True)
    for op in program.operators:
        vars(op)["review"] = lambda params: False  # kernels that have not run leave nothing to review
    workspace, destination = engine.workspace(), engine.block(1 << 26)
    for _ in range(3):  # by the last, the workspace has its size
        calls.clear()
        batch = engine.prepare(program, task_for([Rows(0, 0, 0, len(listing))]), workspace)
        engine.start(batch, destination.address).wait()
        del batch
    assert (calls["launches"], calls["copies"], calls["clearings"], calls["allocations"]) == (*expected, 0)


def test_every_example_with_a_pipeline_is_counted():
    scripts = (ROOT / "examples").glob("*.py")
    assert {script.stem for script in scripts if "@pipeline_def" in script.read_text()} == EXAMPLES.keys()
