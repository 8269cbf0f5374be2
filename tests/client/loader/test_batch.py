import numpy as np

from feedline import fn, pipeline_def


@pipeline_def(batch_size=8, output_names=["as_read", "labels"])
def both_forms():
    _, labels = fn.readers.file(file_root="train", random_shuffle=True)
    return labels, fn.scalar_labels(labels)


def test_a_batch_is_keywords_and_still_a_tuple(client):
    client.register("both-forms", both_forms())
    with client.loader("both-forms") as loader:
        batch = next(iter(loader))
    as_read, labels = batch
    assert (as_read.dtype, as_read.shape, labels.dtype, labels.shape) == ("int32", (8, 1), "int64", (8,))
    np.testing.assert_array_equal(labels, as_read[:, 0])
    for named in (batch.as_dict(), (lambda **keywords: keywords)(**batch)):
        assert list(named) == ["as_read", "labels"] and named["as_read"] is as_read and named["labels"] is labels
    assert "labels" in batch and "images" not in batch
    client.delete("both-forms")
