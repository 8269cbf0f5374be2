"""A data set for each reader, whose samples differ in every output. Packed ones lie in three files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

from feedline import fn, tfrecord
from tests.server.data.formats.shard_files import example, strings, write_records, write_tar
from tests.server.ops.readers.coco_files import note, square
from tests.server.ops.readers.formats import written

COUNT = 24
_FEATURES = {"x": tfrecord.FixedLenFeature([], tfrecord.string)}
_LABELS = ["kind", "marks", "pair", "boxes"]

READERS = {
    "file": lambda **more: fn.readers.file(file_root="pets", **more),
    "numpy": lambda **more: fn.readers.numpy(file_root="arrays", **more),
    "coco": lambda **more: fn.readers.coco(annotations_file="coco.json", polygon_masks=True, image_ids=True, **more),
    "csv": lambda **more: fn.readers.table(path="t.csv", data_column="file", label_columns=["kind"], **more),
    "parquet": lambda **more: fn.readers.table(path="*.parquet", data_column="x", label_columns=_LABELS, **more),
    "labels": lambda **more: fn.readers.table(path="*.parquet", label_columns=_LABELS, **more),
    "lines": lambda **more: fn.readers.table(path="m.json", data_column="audio_filepath", text_columns="long", **more),
    "arrow": lambda **more: fn.readers.table(path="*.feather", data_column="x", text_columns=["kind", "long"], **more),
    "tar": lambda **more: fn.readers.webdataset(paths="*.tar", ext=["bin", "txt", "cls"], numbers=["cls"], **more),
    "tfrecord": lambda **more: fn.readers.tfrecord(path="*.tfrecord", features=_FEATURES, **more)["x"],
    "mxnet": lambda **more: fn.readers.mxnet(path="*.rec", index_path="all.idx", **more),
    "caffe": lambda **more: fn.readers.caffe(path="caffe", **more),
    "caffe2": lambda **more: fn.readers.caffe2(path="caffe2", label_type=4, **more),
    "nemo": lambda **more: fn.readers.nemo_asr(manifest_filepaths="m.json", read_idxs=True, **more),
    "sequence": lambda **more: fn.readers.sequence(file_root="videos", sequence_length=2, stride=2, **more),
}


def body(number):
    return bytes([number]) * (20 + number)


def write_all(root, count=COUNT):
    """A larger `count` adds samples and files, and changes none."""
    numbers = range(count)
    parts = [numbers[start : start + 8] for start in numbers[::8]]
    kinds = [("ant", "bee", "cat")[n % 3] for n in numbers]
    names = [f"pets/{kinds[n]}/{n:02}.jpg" for n in numbers]
    for n in numbers:
        for path, contents in ((names[n], body(n)), (f"arrays/{n:02}.npy", written.saved(np.arange(n + 1)))):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(contents)
    (root / "t.csv").write_text("file,kind\n" + "".join(f"{names[n]},{kinds[n]}\n" for n in numbers))
    coco = {
        "images": [{"id": n, "file_name": names[n], "width": 99, "height": 99} for n in numbers],
        "categories": [{"id": n, "name": kinds[n]} for n in range(3)],
        "annotations": [note(n, k, [n, k, 2, 2], [square(n, k, 2)]) for n in numbers for k in range(n % 4)],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    for shard, part in enumerate(parts):
        columns = {"x": [body(n) for n in part], "kind": [kinds[n] for n in part]}
        columns |= {"marks": [[n] * (n % 3) for n in part], "pair": [[n, -n] for n in part]}
        boxes = pa.array([[[n, k] for k in range(n % 3)] for n in part], pa.list_(pa.list_(pa.int32(), 2)))
        pq.write_table(pa.table(columns | {"boxes": boxes}), root / f"{shard}.parquet")
        long = {"long": [f"{n} " * 10 * n for n in part]}
        pyarrow.feather.write_feather(pa.table(columns | long), root / f"{shard}.feather")
        members = [(("bin", body(n)), ("txt", b"t" * n), ("cls", b"%d" % n)) for n in part]
        write_tar(root / f"{shard}.tar", {f"{n}.{e}": x for n, own in zip(part, members, strict=True) for e, x in own})
        write_records(root / f"{shard}.tfrecord", [example(x=strings(body(n))) for n in part])
    written.write_records(root, *([written.record(body(n), float(n)) for n in part] for part in parts))
    written.write_database(root / "caffe", [written.datum(body(n), n) for n in numbers])
    written.write_database(root / "caffe2", [written.tensors(body(n)) for n in numbers])
    for n in numbers[::2]:
        written.write_sound(root / f"{n // 2}.wav", 200 + n)
    speech = [{"audio_filepath": f"{n // 2}.wav", "offset": n % 2 / 100, "text": "a" * n} for n in numbers]
    written.write_manifest(root / "m.json", [entry | {"long": f"{n}\n" * 10 * n} for n, entry in enumerate(speech)])
    written.write_videos(root / "videos", **{f"v{n:02}": 4 for n in range(count // 2)})
    return root
