"""readers.numpy and readers.coco, listed by a worker and described by the control plane."""

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def
from tests.harness.service import Service
from tests.server.ops.readers import coco_files as coco
from tests.server.ops.readers.npy_files import in_every_storage, store
from tests.support import assert_same, spread

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("arrays")) as service:
        service.add_worker()
        yield service


def described(description):
    return [(output["dtype"], output["layout"], output["shape"]) for output in description["outputs"]]


def test_volumes_with_masks(running):
    volumes = [spread(np.random.default_rng(n), (2 + n, 6, 3), "f2") for n in range(7)]
    store(running.data_root / "volumes", [in_every_storage(volume)[n % 4] for n, volume in enumerate(volumes)])
    store(running.data_root / "masks", [volume[..., 0] > 0 for volume in volumes])

    @pipeline_def(batch_size=3, seed=1)
    def pairs(**more):
        region = {"roi_start": [1, 2], "roi_shape": [1, 4], "roi_axes": [0, 1], "random_shuffle": True} | more
        return fn.readers.numpy(file_root="volumes", **region), fn.readers.numpy(file_root="masks", **region)

    description = running.client.register("pairs", pairs())
    assert described(description) == [("float16", "", [1, 4, None]), ("bool", "", [1, 4])]
    seen = []
    with running.client.loader("pairs") as loader:
        for batch in loader:
            seen += batch.indices.tolist()
            assert_same(list(batch[0]), [volumes[index][1:2, 2:] for index in batch.indices])
            np.testing.assert_array_equal(batch[1], batch[0][..., 0] > 0)
    assert sorted(seen) == list(range(7)) != seen
    with pytest.raises(feedline.FeedlineError, match="'roi_axes' gives the axis 2"):
        running.client.register("beyond", pairs(roi_axes=[0, 2]))


def test_coco_with_masks(running):
    path = coco.store(running.data_root, coco.small())
    options = {"pixelwise_masks": True, "image_ids": True}
    description = running.client.register("coco", coco.reader(path.name, 2, random_shuffle=True, **options))
    assert description["classes"] == ["background", "cat", "ant", "dog"]
    assert described(description) == [
        ("uint8", "", [None]),
        ("float32", "", [None, 4]),
        ("int32", "", [None]),
        ("int32", "HWC", [None, None, 1]),
        ("int32", "", [1]),
    ]
    want, seen = coco.read(path, **options), []
    with running.client.loader("coco", ragged=[0, 1, 2]) as loader:
        for batch in loader:
            seen += batch.indices.tolist()
            for got, samples in zip(batch, want, strict=True):
                assert_same(list(got), [samples[index] for index in batch.indices])
    assert sorted(seen) == [0, 1, 2]
