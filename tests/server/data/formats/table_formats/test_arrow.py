import json
import random

import numpy as np
import pyarrow as pa
import pytest

import feedline
from feedline_server.data.formats.tables import arrow_file
from tests.server.data.formats.table_formats.files import save, strings, values
from tests.server.data.formats.tables import epoch, reader_of


@pytest.mark.parametrize("name", ["t.arrow", "t.feather", "zstd.feather"])
def test_bytes_are_read_where_they_lie(tmp_path, name, monkeypatch):
    monkeypatch.setattr(arrow_file, "_PART_ROWS", 4)
    chance = random.Random(0)
    blobs = [chance.randbytes(chance.choice([0, 1, 9, 3000])) * 2 for _ in range(23)]
    rows = [{"id": i, "other": blobs[-i], "audio": {"bytes": blobs[i], "path": None}} for i in range(23)]
    found, ids = epoch(save(tmp_path, name, rows), data_column="audio", label_columns="id", random_shuffle=True)
    assert [one.tobytes() for one in found] == [blobs[one[0]] for one in ids] and len(ids) == 23


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_every_type_of_string(tmp_path, kind):
    texts = ["b" * 200, "a", "c" * 300, "b" * 200]
    table = pa.table({"text": pa.array(texts, kind)})
    with pa.ipc.new_file(tmp_path / "t", table.schema) as writer:
        writer.write_table(table)
    labels, found = epoch(tmp_path / "t", label_columns="text", text_columns="text")
    assert ([one[0] for one in labels], strings(found)) == ([1, 0, 2, 1], texts)


def test_a_saved_folder_is_read_in_the_order_of_its_state(tmp_path):
    (folder := tmp_path / "set" / "train").mkdir(parents=True)
    for prefix, value in (("a", 1), ("b", 0), ("stale", 9)):
        save(folder, "t.arrow", [{"x": value}], prefix)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": f"{one}t.arrow"} for one in "ba"]}))
    (folder.parent / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert values(folder, label_columns="x") == values(f"{folder}/", label_columns="x") == [[[0], [1]]]
    with pytest.raises(feedline.DataError, match=r"DatasetDict with the splits 'train', 'test'.* as in set/train"):
        reader_of(tmp_path, "set", label_columns="x")
    (folder / "state.json").write_text("{}")
    with pytest.raises(feedline.DataError, match=r"state.json is not as save_to_disk writes it"):
        reader_of(tmp_path, "set/train", label_columns="x")


@pytest.mark.parametrize("name", ["t.arrow", "t.feather"])
def test_any_damage_is_read_or_refused(tmp_path, name):
    save(tmp_path, name, [{"x": [i], "text": "é" * 70 * i} for i in range(4)])
    whole, chance, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(40):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (tmp_path / name).write_bytes(data if chance.random() < 0.8 else data[: chance.randrange(len(data))])
        try:
            reader_of(tmp_path, name, label_columns="x", text_columns="text")
        except feedline.DataError as error:
            refused += name in str(error)
    assert refused > 5


@pytest.mark.torchvision
def test_what_the_datasets_library_writes_reads_back_exactly(tmp_path):
    import datasets

    chance = random.Random(0)
    blobs, pieces = [chance.randbytes(100 + i) for i in range(40)], ["a cat", " ", '"', ",", "\n", "é", "😀", "/", "\\"]
    for i, blob in enumerate(blobs):
        (tmp_path / f"{i}.jpg").write_bytes(blob)
    columns = {
        "id": list(range(40)),
        "image": [str(tmp_path / f"{i}.jpg") for i in range(40)],
        "label": [i % 3 for i in range(40)],
        "score": [i / 8 for i in range(40)],
        "text": ["".join(chance.choices(pieces, k=chance.choice([0, 3, 200]))) for _ in range(40)],
        "objects": [{"bbox": [[0.5, i]] * (i % 3), "kind": [i] * (i % 3)} for i in range(40)],
    }
    whole = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image(decode=False))
    whole = whole.cast_column("label", datasets.ClassLabel(names=["z", "y", "x"]))
    data = whole.shuffle(seed=0).filter(lambda row: row["id"] % 7).select(range(30))
    ids = list(data["id"])
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    data.to_parquet(tmp_path / "t.parquet", batch_size=8)
    data.to_json(tmp_path / "t.json")
    data.to_json(tmp_path / "t.jsonl.gz", force_ascii=False, compression="gzip", batch_size=8)
    data.remove_columns(["image", "objects"]).to_csv(tmp_path / "t.csv")
    data.select_columns("text").to_csv(tmp_path / "text.csv")
    for name in ("saved/train", "saved/train/*.arrow", "t.parquet", "t.json", "t.jsonl.gz", "t.csv", "text.csv"):
        assert strings(epoch(tmp_path / name, text_columns="text")[0]) == list(data["text"]), name
        for key in ["id", "label", "score"] * (name != "text.csv"):
            assert values(tmp_path / name, label_columns=key) == [[[value] for value in data[key]]], name
        if not name.endswith(".csv"):
            images, boxes = epoch(tmp_path / name, data_column="image", label_columns="objects.bbox")
            assert [one.tobytes() for one in images] == [blobs[i] for i in ids], name
            assert [one.tolist() for one in boxes] == [row["bbox"] for row in data["objects"]], name
    assert reader_of(tmp_path, "saved/train", label_columns="label").listing.classes == ["z", "y", "x"]
    with pytest.raises(feedline.DataError, match="the splits 'train'"):
        reader_of(tmp_path, "saved", label_columns="label")
    grid = np.arange(12, dtype=np.int32).reshape(2, 2, 3)
    features = datasets.Features(grid=datasets.Array2D((2, 3), "int32"))
    datasets.Dataset.from_dict({"grid": grid}, features).save_to_disk(tmp_path / "grids")
    assert values(tmp_path / "grids", label_columns="grid") == [grid.tolist()]
