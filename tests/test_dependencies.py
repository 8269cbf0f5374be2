"""What pyproject.toml declares is what the code imports, and its lowest versions work."""

import importlib.metadata
import io
import shutil
import sys
import time

import httpx
import imagecodecs
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import tifffile
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from feedline import fn, tfrecord, types
from feedline_server.data.storage.stores import connections
from tests.harness.environments import CLIENT, PROJECT, first_batches, run
from tests.harness.service import Daemon
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.imports import imported_names
from tests.server.data.formats.shard_files import example, integers, pipeline_of, write_records
from tests.server.ops.decoders.image_files import encode, pillow
from tests.server.ops.readers.formats.written import datum, write_database
from tests.server.ops.readers.text.tokenizers_of_tests import word_piece, write_tokenizer
from tests.server.ops.video import videos
from tests.support import ROOT, noise

EXTRAS = ["coco", "gcs", "lmdb", "parquet", "postgres", "s3", "tokenizers", "video"]
# The distributions that are not named like their modules.
DISTRIBUTIONS = {
    "cuda.bindings": "cuda-bindings",
    "cupy": "cupy-cuda13x",
    "google.auth": "google-auth",
    "google.protobuf": "protobuf",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "PIL": "pillow",
}


def imported(paths):
    """The distributions that these files import."""
    found = set()
    for name in (name for path in paths for name in imported_names(path)):
        top = name.partition(".")[0]
        if top not in (*sys.stdlib_module_names, "feedline", "feedline_server"):
            module = ".".join(name.split(".")[:2]) if top in ("cuda", "google") else top
            found.add(canonicalize_name(DISTRIBUTIONS.get(module, module)))
    return found


def declared(pyproject, extras):
    project = pyproject["project"]
    lists = project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras)
    return {requirement.name: requirement for lines in lists for requirement in map(Requirement, lines)}


def test_the_client_declares_what_it_imports():
    # A plugin imports the framework that its user already has.
    frameworks = {"accelerate", "datasets", "jax", "numba", "tensorflow", "torch", "torchvision", "transformers"}
    assert imported(ROOT.glob("client/**/*.py")) - frameworks == declared(CLIENT, ["code", "cuda13"]).keys()


def test_the_whole_project_declares_what_it_imports():
    used = imported(ROOT.glob("server/**/*.py")) | declared(CLIENT, ["code", "cuda13"]).keys()
    assert used == declared(PROJECT, [*EXTRAS, "cuda13"]).keys()


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_no_release_of_the_compiler_is_allowed_beyond_the_tested_one(name):
    major, minor, *_ = importlib.metadata.version(name).split(".")
    allowed = declared(PROJECT, [])[name].specifier
    assert f"{major}.{minor}.9" in allowed and f"{major}.{int(minor) + 1}.0" not in allowed


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def pictures():
    """A file for each library that decodes, with the numbers that it holds."""
    (shallow,), (deep,) = noise([(40, 48, 3)]), noise([(40, 48, 3)], np.uint16)
    deep = deep * np.uint16(251)
    jpeg = encode(shallow, "JPEG", progressive=True)
    return {
        "simplejpeg.jpg": (jpeg, pillow(jpeg)),
        "pillow.webp": (encode(shallow, "WEBP", lossless=True), shallow),
        "imagecodecs.png": (imagecodecs.png_encode(deep), deep),
        "imagecodecs.jp2": (imagecodecs.jpeg2k_encode(deep, reversible=True), deep),
        "tifffile.tif": (written(lambda file: tifffile.imwrite(file, deep, compression="lzw")), deep),
    }


def after_a_check_for_stalls(handler):
    time.sleep(2 * connections._WATCH_SECONDS)
    handler.normal()


def cases(folder, buckets):
    """By name, the output of a pipeline that uses one of the libraries, and the samples that it must give."""
    images, sound = pictures(), np.arange(-500, 500, dtype=np.int16)
    for name, (content, _) in images.items():
        (folder / name).write_bytes(content)
    bits = noise([(40, 48)])[0] > 127
    (folder / "fax.tif").write_bytes(encode(bits, "TIFF", compression="group4"))
    soundfile.write(folder / "sound.flac", sound, 8000)
    write_records(folder / "one.tfrecord", [example(label=integers(7))])
    pyarrow.parquet.write_table(pyarrow.table({"label": [5]}), folder / "one.parquet")
    write_database(folder / "database", [datum(b"image", 6)])

    def read(root, *files):
        return fn.readers.file(file_root=str(root), files=list(files))[0]

    decoded = fn.decoders.image(read(folder, *images), output_type=types.RAW, dtype=types.UINT16)
    yield "images", decoded, [numbers for _, numbers in images.values()]
    yield "fax", fn.decoders.image(read(folder, "fax.tif"), output_type=types.RAW), [bits[..., None]]
    yield "sound", fn.decoders.audio(read(folder, "sound.flac"), dtype=types.INT16)[0], [sound[:, None]]
    features = {"label": tfrecord.FixedLenFeature([1], tfrecord.int64)}
    yield "tfrecord", fn.readers.tfrecord(path="one.tfrecord", features=features, checksums=True)["label"], [[7]]
    yield "parquet", fn.readers.table(path="one.parquet", label_columns=["label"]), [[5]]
    (path,) = videos.write(folder, {"one.mp4": "h264.mp4"})
    clips = fn.readers.video(filenames=path, sequence_length=2, stride=9, indices=[1])
    yield "video", clips, [videos.plain(videos.video("h264.mp4"))[0][[18, 27]]]
    yield "lmdb", fn.readers.caffe(path="database")[1], [[6]]
    (folder / "caption.txt").write_text("a cat")
    tokenizer = write_tokenizer(folder, word_piece())
    yield "tokens", fn.tokenize(read(folder, "caption.txt"), tokenizer=tokenizer, max_length=5)[0], [[1, 4, 7, 2, 3]]
    for scheme, root in buckets.items():
        yield scheme, read(root, scheme), [list(b"bytes")]


@pytest.mark.slow
def test_the_lowest_versions_work(tmp_path, store):  # noqa: F811
    prefix, uv = tmp_path / "environment", (sys.executable, "-m", "uv", "--quiet")
    python, command = prefix / "bin/python", prefix / "bin/feedline"
    run(*uv, "venv", "--python", sys.executable, prefix, cwd=tmp_path)
    # Only what a pyproject.toml names counts as direct, so the project's own wheel is not enough.
    lowest = (
        "--resolution",
        "lowest-direct",
        "--requirements",
        "pyproject.toml",
        *(f"--extra={name}" for name in EXTRAS),
    )
    run(*uv, "pip", "install", "--python", python, *lowest, ".", cwd=ROOT)

    # uv passes over a bound that cannot be met together with the others, which would then go untested.
    frozen = run(*uv[:-1], "pip", "freeze", "--python", python, cwd=tmp_path)
    installed = dict(line.split("==") for line in frozen.splitlines() if "==" in line)
    for name, requirement in declared(PROJECT, EXTRAS).items():
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        assert Version(installed[name]) == Version(bound), name

    assert "  [env var: FEEDLINE_" in run(command, "serve", "--help", cwd=tmp_path)
    program = "import google_crc32c, psycopg, pycocotools.mask; print(google_crc32c.implementation)"
    assert run(python, "-c", program, cwd=tmp_path) == "c\n"

    buckets = {scheme: store.put({scheme: b"bytes"}, scheme) for scheme in ("http", "s3", "gs")}
    store.fail("http", after_a_check_for_stalls, forever=True)
    found = {name: (node, samples) for name, node, samples in cases(tmp_path, buckets)}
    pipelines = {name: pipeline_of(node, len(samples)) for name, (node, samples) in found.items()}
    roots = [f"--data-root={root}" for root in (tmp_path, *buckets.values())]
    options = "--port", 0, "--state-dir", tmp_path / "state", "--device", "cpu"
    with Daemon("serve", *roots, *options, program=[command], fresh=True) as service:
        url = service.wait_for(r"serving at (\S+);")[1]
        batches = first_batches(python, url, "grpc", pipelines, tmp_path)
        for path in ("/", "/metrics", "/openapi.json", "/v1/workers"):
            httpx.get(url + path, trust_env=False, timeout=60).raise_for_status()
    for name, (_, samples) in found.items():
        np.testing.assert_array_equal(batches[name][0], samples, err_msg=name)
    shutil.rmtree(prefix)  # it is large, and pytest would keep it
