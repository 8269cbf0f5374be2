import json

import pytest

import feedline
from feedline import fn
from feedline.plugin._origin import stable_name


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le", "utf-16-be"])
def test_json_with_a_byte_order_mark_and_windows_line_ends(encoding):
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(*fn.readers.file(file_root="café"))
    text = "\ufeff" + json.dumps(pipeline.to_dict(), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert feedline.Pipeline.deserialize(text.encode(encoding) if encoding else text).to_dict() == pipeline.to_dict()


def test_the_name_that_checkpoints_of_a_front_end_hold_stays():
    pipeline = feedline.Pipeline(4)
    pipeline.set_outputs(*feedline.fn.readers.file(file_root="train"))
    assert stable_name(pipeline) == "pipeline-1c4d19a786945c6f"
