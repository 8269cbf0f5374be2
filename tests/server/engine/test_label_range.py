"""Labels that `num_classes` has no place for."""

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline.auto_aug import mixing
from tests.server.ops.readers.files import write
from tests.support import compute, noise


@pytest.mark.parametrize("mix", [mixing.mixup, mixing.cutmix])
@pytest.mark.parametrize("label", [np.int32(3), np.int64(-1), np.uint8(255), np.float32(1.5), np.float32("nan")])
def test_mixing_refuses_a_label_that_is_no_class(device, mix, label):
    labels = list(np.array([[2], [label], [0]], label.dtype))
    with pytest.raises(feedline.DataError, match=f"sample 1 .*the label is {label}, .*num_classes=3 .* 0 to 2"):
        compute(device, lambda x, y: mix(x, y, num_classes=3), noise([(4, 4, 3)] * 3), labels, layout="HWC")


def test_each_batch_is_checked_also_after_arithmetic():
    batches = iter(np.int32([[[1], [3]], [[1], [0]]]))
    pipeline = feedline.Pipeline(2, prefetch_queue_depth=1)
    pipeline.set_outputs(fn.one_hot(fn.external_source(batches) - 1, num_classes=3, strict=True))
    assert pipeline.run()[0].as_array().tolist() == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(feedline.DataError, match="the label is -1"):
        pipeline.run()


@pytest.mark.parametrize("reader", ["file", "table"])
@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"num_classes": 2}, "1 of the labels of fn.readers"),
        ({"num_classes": 2, "strict": False}, None),
        ({"num_classes": 3}, None),
    ],
)
def test_one_hot_keeps_dalis_zeros_but_the_listing_names_them(tmp_path, caplog, reader, options, warning):
    (path := write(tmp_path, "a.jpg") / "t.csv").write_text("path,label\na.jpg,1\na.jpg,2\n")
    if reader == "file":
        _, labels = fn.readers.file(file_list=path)
    else:
        _, labels = fn.readers.table(path=path, data_column="path", label_columns="label")
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.one_hot(labels, **options))
    np.testing.assert_array_equal(pipeline.run()[0].as_array(), np.eye(3)[1:, : options["num_classes"]])
    assert [warning in message and "such as 2" in message for message in caplog.messages] == [True] * bool(warning)
