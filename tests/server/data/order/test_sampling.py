"""Weighted epochs, and readers that must stay in step."""

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline.errors import ArgumentError, DataError
from feedline_server.data.order.weighted import WeightedOrder
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.server.ops.readers.files import reader, write


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Classes of 100, 17 and 3 files, and one without any."""
    names = [f"{kind}/{number}.jpg" for kind, count in (("a", 100), ("b", 17), ("c", 3)) for number in range(count)]
    root = write(tmp_path_factory.mktemp("skewed"), *names)
    (root / "d").mkdir()
    return root


def read(pipeline, runs=1, output=0):
    return [sample.tobytes().decode() for _ in range(runs) for sample in pipeline.run()[output]]


def counts(names):
    return [sum(name.startswith(kind) for name in names) for kind in "abc"]


def pair(images, masks, batch_size=4):
    pipeline = feedline.Pipeline(batch_size, seed=0)
    pipeline.set_outputs(fn.readers.file(**images)[0], fn.readers.file(**masks)[0])
    return pipeline


def warnings_of(pipeline):
    return [warning for each in list_dataset(CheckedGraph(pipeline.to_dict()), Roots()) for warning in each.warnings]


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"balance_classes": True}, [40, 40, 40]),
        ({"balance_classes": True, "class_weights": [1, 0, 3, 5]}, [30, 0, 90]),
        ({"class_weights": [0.03, 0, 1, 1]}, [60, 0, 60]),
        ({"weights": [0] * 100 + [1] * 20}, [0, 102, 18]),
        ({"weights": [0] * 100 + [1] * 19 + [9], "balance_classes": True}, [0, 60, 60]),
    ],
)
def test_every_epoch_has_the_shares_that_were_asked_for(skewed, options, want):
    pipeline = reader(120, file_root=skewed, **options)
    epochs = [read(pipeline) for _ in range(3)]
    assert [counts(epoch) for epoch in epochs] == [want] * 3
    assert epochs[0] != epochs[1] != sorted(epochs[1])


def test_equal_weights_give_each_sample_once(skewed):
    assert len(set(read(reader(120, file_root=skewed, weights=[0.1] * 120)))) == 120


def test_counts_follow_the_weights_whatever_their_pattern():
    weights = np.tile([0.5, 0.5, 2, 0, 0.01, 2.99], 50)
    order, positions = WeightedOrder(weights), np.arange(300)
    drawn = np.array([np.bincount(order.indices(1, np.full(300, e), positions), minlength=300) for e in range(400)])
    assert (abs(drawn - weights) < 2).all() and not drawn[:, 3::6].any()
    assert abs(drawn.mean(axis=0) - weights).max() < 0.12
    # No epoch prefers the first of two neighbours to the second.
    assert abs(drawn[:, 0::6].sum(axis=1) - drawn[:, 1::6].sum(axis=1)).max() < 30


def test_the_weighted_order_is_frozen():
    order = WeightedOrder(np.array([1, 0, 2, 0.5, 4, 1, 1, 0.25, 3, 0]))
    assert order.indices(7, np.full(10, 3), np.arange(10)).tolist() == [2, 5, 4, 2, 0, 8, 6, 8, 4, 4]


def test_a_weighted_epoch_is_the_same_for_any_batch_size_and_shards(skewed):
    options = {"file_root": skewed, "balance_classes": True}
    whole = read(reader(120, **options))
    assert read(reader(8, **options), 15) == whole
    first, second = (read(reader(60, **options, num_shards=2, shard_id=i, seed=i)) for i in (0, 1))
    assert first + second == whole


def test_labels_need_not_be_small_or_positive(skewed):
    files = ["a/0.jpg", "a/1.jpg", "a/2.jpg", "b/0.jpg"]
    got = read(reader(4, file_root=skewed, files=files, labels=[-5, -5, -5, 2**31 - 1], balance_classes=True))
    assert counts(got) == [2, 2, 0]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"weights": [1, 2]}, DataError, "'weights' has 2 items, and the data set has 120 samples"),
        ({"weights": [0] * 120}, DataError, "every sample has the weight 0"),
        ({"weights": [-1]}, ArgumentError, "0 or more, not -1"),
        ({"class_weights": [1, 1, 1]}, DataError, "'class_weights' has 3 items, and the labels run from 0 to 3"),
        ({"class_weights": [1] * 5}, DataError, "'class_weights' has 5 items"),
        ({"files": ["a/0.jpg"], "labels": [-1], "class_weights": [1]}, DataError, "the labels run from -1"),
    ],
)
def test_weights_that_do_not_fit_are_refused(skewed, options, kind, message):
    with pytest.raises(kind, match=message):
        reader(file_root=skewed, **options).build()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"random_shuffle": True}, {"random_shuffle": True}),
        ({"random_shuffle": True, "seed": 5}, {"random_shuffle": True, "seed": 5}),
        ({"shuffle_after_epoch": True, "num_shards": 2, "seed": 1}, {"shuffle_after_epoch": True, "num_shards": 2}),
        ({"balance_classes": True}, {}),
        ({"random_shuffle": True}, {"weights": [1, 2, 3] * 4}),
    ],
)
def test_images_stay_with_their_masks(tmp_path, one, other):
    stems = [f"{'ab'[number > 8]}/{number:02}" for number in range(12)]
    write(tmp_path, *(f"{folder}/{stem}.png" for stem in stems for folder in ("image", "masks")))
    pipeline = pair({"file_root": tmp_path / "image", **one}, {"file_root": tmp_path / "masks", **other})
    rows = [[[sample.tobytes()[6:] for sample in output] for output in pipeline.run()] for _ in range(6)]
    assert all(images == masks for images, masks in rows)
    assert [name for images, _ in rows[:3] for name in images] != [f"{stem}.png".encode() for stem in stems]
    assert not warnings_of(pipeline)


def test_orders_that_differ_are_refused_unless_the_seeds_say_so(skewed):
    plain = {"file_root": skewed, "dir_filters": "[abc]"}
    with pytest.raises(ArgumentError, match=r"its 'random_shuffle' differs from fn.readers.file .* independent=True"):
        pair(plain | {"random_shuffle": True}, plain).build()
    with pytest.raises(ArgumentError, match="has weights too"):
        pair(plain | {"balance_classes": True}, plain | {"balance_classes": True}).build()
    (warning,) = warnings_of(pair(*(plain | {"random_shuffle": True, "seed": seed} for seed in (1, 2))))
    assert "different seeds, so their samples do not stay together" in warning
    (warning,) = warnings_of(pair(*[plain | {"random_shuffle": True}] * 2))
    assert "the same sample in every row" in warning
    assert not warnings_of(pair(*[plain | {"random_shuffle": True, "seed": 1}] * 2))


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (["1.jpg", "10.jpg", "2.jpg"], ["1_m.png", "10_m.png", "2_m.png"], "sample 0 is 1.jpg with 10_m.png"),
        (["a.jpg", "b.jpg", "c.jpg"], ["a.png", "c.png", "d.png"], "sample 1 is b.jpg with c.png"),
        (["x1.2.jp2", "x1.3.jp2"], ["y1.2.png", "y1.3.png"], None),
        (["a.jpg", "b.jpg", "c.jpg"], ["x.png", "y.png", "z.png"], None),
    ],
)
def test_pairs_that_are_listed_out_of_step_are_reported(tmp_path, images, masks, message):
    found = warnings_of(
        pair({"file_root": write(tmp_path / "i", *images)}, {"file_root": write(tmp_path / "m", *masks)})
    )
    assert len(found) == bool(message) and all(message in warning for warning in found)
