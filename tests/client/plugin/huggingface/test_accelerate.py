"""An epoch has 6 batches, and gradients accumulate over 4."""

import pytest

from feedline.errors import ArgumentError, StateError
from tests.client.plugin.huggingface.checks import assert_two_exact_epochs, rows
from tests.client.plugin.huggingface.samples import Numbered

pytestmark = pytest.mark.torchvision
KINDS = ["dataloader", "loader"]


@pytest.fixture
def accelerator(runs):
    return runs.Accelerator(cpu=True)


def assert_right(*ranks):
    assert_two_exact_epochs(rows(*ranks))
    for rank in ranks:
        assert rank["steps"] == [4, 6, 10, 12] and rank["weights"] == ranks[0]["weights"]
        assert rank["gathered"] == [number for number, _ in rows(*ranks)]


@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_trains_and_resumes(runs, url, tmp_path, kind):
    assert_right(whole := runs.accelerated(url, tmp_path, kind, 4))
    for done in (4, 6, 10):
        for skips in (False, True):
            rest = runs.accelerated(url, tmp_path, kind, 4, done, skips)
            assert rest["seen"] == whole["seen"][done:] and rest["weights"] == whole["weights"]
    with pytest.raises(StateError, match=r"after 16 samples of epoch 0.*after 12\. Leave out skip_first_batches"):
        runs.accelerated(url, tmp_path, kind, 3, 4, skips=True)


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_train_and_resume(two_ranks, kind):
    assert_right(*two_ranks[f"accelerate {kind}"])
    for done in (4, 6, 10):
        for whole, rest in zip(two_ranks[f"accelerate {kind}"], two_ranks[f"accelerate {kind} {done}"], strict=True):
            assert rest["seen"] == whole["seen"][done:] and rest["weights"] == whole["weights"]


def test_what_is_gathered_in_the_last_step(two_ranks):
    assert two_ranks["gather"][0] == two_ranks["gather"][1]
    one_is_empty, unequal, with_a_bad_sample = two_ranks["gather"][0]
    assert one_is_empty == {"rows": [20], "objects": ["20"], "repeated": [0], "scalars": [0], "plain": [20, 20]}
    assert unequal["rows"] == unequal["plain"] == [16, 17, 18, 19, 20]
    assert (unequal["repeated"], unequal["scalars"]) == ([0, 0, 0, 1, 1], [0, 1])
    assert with_a_bad_sample["rows"] == list(map(int, with_a_bad_sample["objects"])) == [16, 18, 19, 20]


def test_only_padding_has_no_gradient(two_ranks):
    assert two_ranks["gradients"] == ([[1], [1, 1], [1, 1, 1]], [[0], [0, 0], [1, 1, 0]])


@pytest.mark.parametrize("kind", KINDS)
def test_skipped_batches_are_not_fetched(runs, url, accelerator, kind):
    loader = accelerator.prepare(runs.source(url, kind, 4))
    loader.set_epoch(3)
    rest = accelerator.skip_first_batches(loader, 4)
    got = [batch["number"].tolist() for batch in rest]
    assert len(rest) == loader.stats()["batches"] == 2 and loader.state_dict()["epoch"] == 4
    loader.set_epoch(3)
    assert got == [batch["number"].tolist() for batch in loader][4:]
    assert list(accelerator.skip_first_batches(loader, 6)) == []


def test_an_inner_loop_that_is_left_does_not_hide_the_outer_ones_end(runs, url, accelerator):
    outer, inner = accelerator.prepare(runs.source(url, "loader", 8), runs.source(url, "loader", 21))
    ends = []
    for _ in outer:
        next(iter(inner))
        ends.append(accelerator.gradient_state.end_of_dataloader)
    assert ends == [False, False, True] and not accelerator.gradient_state.in_dataloader


def test_batches_are_placed(runs, url, accelerator, monkeypatch):
    monkeypatch.setattr(accelerator.state, "device", runs.torch.device("meta"))
    loaders = accelerator.prepare(*(runs.source(url, "dataloader", 4) for _ in "ab"), device_placement=[True, False])
    assert [next(iter(loader))["features"].device.type for loader in loaders] == ["meta", "cpu"]


def test_pytorchs_loaders_are_left_to_accelerate(runs, accelerator):
    loader = accelerator.prepare(runs.torch.utils.data.DataLoader(Numbered(5), 2))
    rest = accelerator.skip_first_batches(loader, 1)
    assert [accelerator.gather_for_metrics(batch["number"]).tolist() for batch in rest] == [[2, 3], [4]]


def test_a_checkpoint_without_the_loaders_place_is_refused(runs, url, accelerator, tmp_path):
    accelerator.save_state(tmp_path)
    accelerator.prepare(runs.source(url, "loader", 4))
    with pytest.raises(StateError, match="places of 0 Feedline loaders, and 1 are prepared"):
        accelerator.load_state(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1, "world_size": 2}, "rank 1 of 2, and accelerate's process is 0 of 1"),
        ({"last_batch": "pad"}, "Use 'partial' or 'drop'"),
        ({"framework": "numpy"}, "framework='torch'"),
    ],
)
def test_loaders_that_cannot_be_prepared(runs, url, accelerator, options, message):
    with pytest.raises(ArgumentError, match=message):
        accelerator.prepare(runs.source(url, "loader", 4, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_the_stock_accelerator_is_stopped(runs, url, accelerator, kind):
    import accelerate

    stock, loader = accelerate.Accelerator(cpu=True), runs.source(url, kind, 4)
    for call in (
        lambda: stock.prepare(loader),
        lambda: stock.prepare(runs.Mean(), loader),
        lambda: stock.prepare_data_loader(loader),
        lambda: stock.skip_first_batches(loader, 1),
        lambda: accelerate.skip_first_batches(accelerator.prepare(loader), 1),
    ):
        with pytest.raises(ArgumentError, match=r"from feedline\.plugin\.huggingface"):
            call()
    stock.register_for_checkpointing(loader)  # which is right, without `prepare`
