import os
import random
import sys

import numpy as np
import pytest

import feedline
from feedline_server.data.formats.caffe.databases import list_values
from feedline_server.data.formats.caffe.records import PIXELS, Datums, Tensors
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import SampleError
from tests.server.ops.readers.formats.written import batch_of, damaged, datum, field, read, tensors, write_database
from tests.support import assert_same, noise


def test_values_of_any_size_are_read_in_the_order_of_their_keys(tmp_path):
    draw = random.Random(0)
    images = [draw.randbytes(draw.choice([0, 5, 700, 2030, 4096, 30_000])) for _ in range(300)]
    labels = [draw.choice([None, 0, -3, 2**31 - 1]) for _ in images]
    values = list(map(datum, images, labels))
    paths = [write_database(tmp_path / "a", values[:250]), write_database(tmp_path / "b", values[250:]) + "/data.mdb"]
    contents, found = read(lambda fn: fn.readers.caffe(path=paths), 300)
    assert [one.tobytes() for one in contents] == images
    assert [one.tolist() for one in found] == [[] if label is None else [label] for label in labels]


def test_raw_pixels_and_outputs_that_are_switched_off(tmp_path):
    images = noise([(2, 3, 1), (5, 4, 3)])
    path = write_database(tmp_path, [datum(image, 7) for image in images])
    assert_same(*read(lambda fn: fn.caffe_reader(path=path, label_available=False), 2), images)
    assert np.array(read(lambda fn: fn.readers.caffe(path=path, image_available=False), 2)).tolist() == [[[7], [7]]]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "label_type, stored, label",
    [
        (0, [np.int32([-2])], np.int32([-2])),
        (1, [np.float32([3, 0]), b"passed over"], np.float32([1, 0, 0, 1])),
        (2, [np.float32([0.5, 2, 3])], np.float32([0.5, 2, 3])),
        (3, [np.int32([2, 1]), np.float32([0.5, 4])], np.float32([0, 4, 0.5, 0])),
        (4, [], None),
    ],
)
def test_each_type_of_label_with_further_tensors(tmp_path, label_type, stored, label, packed):
    (image,), further = noise([(2, 3)]), [np.int64([2**40, -1]), np.float32([]), np.int32([1, 2, 3, 4])]
    path = write_database(tmp_path, [tensors(image, *stored, *further, packed=packed)])
    arguments = {"label_type": label_type, "num_labels": 4, "additional_inputs": 2, "bbox": True}
    outputs = read(lambda fn: fn.readers.caffe2(path=path, **arguments), 1)
    unused = [np.uint8([])] * (label_type in (1, 3))
    assert_same([one for (one,) in outputs], [image[..., None], *[label] * (label is not None), *further, *unused])


@pytest.mark.parametrize(
    "reader, arguments, value, message",
    [
        ("caffe", {}, datum(b"abcdef")[:4], "damaged, or is not a Caffe Datum"),
        ("caffe", {}, datum(np.uint8([[[1]]])), "the image is pixels here, but encoded in most"),
        ("caffe", {}, field(6, 1.0), "float_data"),
        ("caffe2", {}, tensors(b"a"), "has 1 tensors, and the reader's arguments ask for 2: the image, the label"),
        ("caffe2", {}, tensors(b"a", np.float32([1])), "the label is float32 here, but int32 in most"),
        ("caffe2", {}, tensors(b"a", np.int32([1, 2])), "has 2 labels"),
        ("caffe2", {"label_type": 1, "num_labels": 2}, tensors(b"a", np.int32([2])), "allows 0 to 1"),
    ],
)
def test_a_bad_record_is_named_by_its_key(tmp_path, reader, arguments, value, message):
    good = datum(b"a", 1) if reader == "caffe" else tensors(b"a", np.int32([1]))
    path = write_database(tmp_path, [value, good, good])
    with pytest.raises(feedline.DataError, match=rf"sample 0 \(00000 in {path}/data.mdb\): .*{message}"):
        read(lambda fn: getattr(fn.readers, reader)(path=path, **arguments), 3)


def test_any_damage_gives_a_bad_sample_or_bytes_of_that_record_alone():
    (image,), kinds = noise([(2, 3, 2)]), [PIXELS, "int32", "float32"]

    def of_datums(records):
        return [Datums(records).labels(), Datums(records).images(PIXELS)]

    def of_tensors(records):
        return [one.take(one.name) for one in Tensors.each_of(records, kinds)[::-1]]

    whole = tensors(image, np.int32([-1, 300]), np.float32([1, 2]))
    for parse, good in ((of_datums, datum(image, 300)), (of_tensors, whole)):
        expected, refused = [output[0] for output in parse(batch_of(good))], 0
        for wrong in damaged(good, 400):
            try:
                outputs = parse(batch_of(good, wrong, good))
                assert sum(output.counts[1] for output in outputs) <= len(wrong)
                assert_same([output[2] for output in outputs], expected)
            except SampleError as error:
                assert error.row == 1
                refused += 1
        assert 100 < refused < 400


def test_a_wrong_database_is_refused(tmp_path, monkeypatch):
    def refused(path, message, roots=()):
        with pytest.raises(feedline.DataError, match=message):
            list_values(Roots(roots), [str(path)], lambda count: None)

    path = write_database(tmp_path / "a", [datum(bytes(9000))] * 9)
    refused(tmp_path, "data.mdb does not exist")
    refused("s3://bucket/train", "LMDB opens only local files")
    refused(write_database(tmp_path / "empty", []), "there are no records")
    refused(path, "outside the worker's data roots", [tmp_path / "empty"])
    with pytest.raises(feedline.DataError, match=r"none of the 9 records tried .* 00000 in .*has 0 tensors"):
        read(lambda fn: fn.readers.caffe2(path=path), 1)
    os.truncate(f"{path}/data.mdb", 40_000)
    refused(path, "data.mdb: it is cut short")
    (tmp_path / "text").write_text("text" * 9000)
    refused(tmp_path / "text", "LMDB cannot read it")
    monkeypatch.setitem(sys.modules, "lmdb", None)
    refused(path, r"pip install 'feedline\[lmdb\]'")
