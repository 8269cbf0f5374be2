"""Tables, and pipelines as editors save them, through a control plane and a worker."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline
from feedline import fn
from tests.harness.rest import http_for
from tests.harness.service import Service, feedline_says
from tests.server.control.preview.tiles import tiles_of
from tests.server.data.formats.table_formats.files import ONE_OF_EACH, save

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("tables")) as running:
        running.add_worker("cpu", "--file-cache", "4MiB")
        yield running


def test_a_parquet_table_beside_a_spreadsheet(service):
    random, root = np.random.default_rng(0), service.data_root
    blobs = [random.bytes(size) for size in random.integers(1, 90_000, 21)]
    for part, (ids, compression) in enumerate([(range(10), "snappy"), (range(10, 21), "zstd")]):
        columns = {"image": [{"bytes": blobs[i]} for i in ids], "boxes": [[[i, 0.5]] * (i % 3) for i in ids]}
        pq.write_table(pa.table(columns), root / f"part-{part}.parquet", row_group_size=4, compression=compression)
    rows = "".join(f"{'odd' if i % 2 else 'even'};{i},5\r\n" for i in range(21))
    (root / "labels.csv").write_bytes(f"My labels;\r\nKind;Score\r\n{rows}".encode("utf-16"))
    pipeline, shuffled = feedline.Pipeline(4, seed=1), {"random_shuffle": True}
    pipeline.set_outputs(
        *fn.readers.table(path="labels.csv", label_columns=["kind", "score"], decimal=",", **shuffled),
        *fn.readers.table(path="part-*.parquet", data_column="image", label_columns="boxes", **shuffled),
    )
    about = service.client.register("tables", pipeline)
    assert (about["samples"], about["classes"]) == (21, ["even", "odd"])
    outputs = [(output["dtype"], output["shape"]) for output in about["outputs"]]
    assert outputs == [("int32", [1]), ("float64", [1]), ("uint8", [None]), ("float64", [None, 2])]
    with service.client.loader("tables", ragged=[2, 3]) as loader:
        for _ in range(2):
            seen = []
            for batch in loader:
                for i, kind, score, blob, boxes in zip(batch.indices, *batch, strict=True):
                    assert (kind[0], score[0], blob.tobytes()) == (i % 2, i + 0.5, blobs[i])
                    assert boxes.tolist() == [[i, 0.5]] * (i % 3)
                    seen.append(i)
            assert sorted(seen) == list(range(21)) != seen


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_captions_are_filtered_grouped_and_given_as_strings(service, name):
    captions = [f'"é{i}" ' + random.Random(i).randbytes(9 * i).hex() for i in range(24)]
    Image.new("RGB", (4, 4)).save(service.data_root / "a.png")
    save(service.data_root, name, [{"file": "a.png", "id": i, "text": text} for i, text in enumerate(captions)])
    choice = {"filters": [("id", ">=", 4)], "group_by": "text", "group_size": 4}
    files, ids, texts = fn.readers.table(
        path=name, data_column="file", label_columns="id", text_columns="text", **choice
    )
    pipeline = feedline.Pipeline(4, seed=1)
    pipeline.set_outputs(fn.decoders.image(files), ids, texts)
    assert service.client.register("captions", pipeline)["samples"] == 20
    with service.client.loader("captions", strings=[2]) as loader:
        pairs = [(int(i[0]), text) for _, ids, texts in loader for i, text in zip(ids, texts, strict=True)]
    assert sorted(pairs) == list(enumerate(captions))[4:]
    assert len(tiles_of(service, "captions", count=2)) == 2


def test_a_pipeline_saved_on_windows_registers_by_every_way(service, tmp_path):
    (service.data_root / "café.csv").write_text("x\n1\n")
    node = {"op": "readers.table", "args": {"path": "café.csv", "label_columns": ["x"]}, "outputs": ["x"]}
    document = {"batch_size": 1, "nodes": [node], "outputs": ["x"]}
    version = service.client.register("saved", document)["version"]
    text = "\ufeff" + json.dumps(document, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert service.client.register("saved", text)["version"] == version
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        (tmp_path / "saved.json").write_bytes(data := text.encode(encoding))
        assert service.client.register("saved", data)["version"] == version
        with http_for(service) as http:
            assert http.put("/v1/pipelines/saved", content=data).json()["version"] == version
        assert version in feedline_says("register", "saved", tmp_path / "saved.json", FEEDLINE_CONTROL=service.url)
