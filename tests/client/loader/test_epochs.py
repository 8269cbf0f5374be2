import itertools
import json
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feedline
from feedline import fn, pipeline_def
from tests.harness.service import contents, indices
from tests.support import recipe


def rows(batches):
    return [(i, image.tobytes()) for b in batches for i, image in zip(b.indices[b.mask], b[0][b.mask], strict=True)]


def on_ranks(client, world_size, state=None, steps=None, name="train", **options):
    """The steps of all ranks, in the global order; and the state after them."""
    by_rank, states = [], []
    for rank in range(world_size):
        with client.loader(name, rank=rank, world_size=world_size, **options) as loader:
            if state:
                loader.load_state_dict(state)
            by_rank.append(list(itertools.islice(loader, steps)))
            states.append(loader.state_dict())
    assert states == states[:1] * world_size
    return [batch for step in zip(*by_rank, strict=True) for batch in step], json.loads(json.dumps(states[0]))


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 8), (3, 5), (4, 13)])
def test_ranks_see_one_order_and_the_same_augmentations(client, world_size, batch_size):
    assert rows(on_ranks(client, world_size, batch_size=batch_size)[0]) == rows(on_ranks(client, 1)[0])


def test_the_three_policies_for_a_last_step_of_one_sample(client):
    def last_step(policy):
        return on_ranks(client, 2, batch_size=13, last_batch=policy)[0][4:]

    (real, empty), padded = last_step("partial"), last_step("pad")
    assert (real.mask.tolist(), empty.mask.tolist(), empty.indices.tolist()) == ([True], [False], [-1])
    assert [batch.mask.tolist() for batch in padded] == [[True] + [False] * 12, [False] * 13]
    assert all((batch[0] == real[0]).all() for batch in (empty, *padded))
    assert last_step("drop") == []


def test_resuming_on_other_ranks_misses_and_repeats_nothing(client):
    before, state = on_ranks(client, 2, steps=2, batch_size=6, seed=3)
    after, end = on_ranks(client, 3, state=state, batch_size=4)
    assert rows(before + after) == rows(on_ranks(client, 1, seed=3)[0])
    assert (state["epoch"], state["offset"], end["epoch"], end["offset"], end["seed"]) == (0, 24, 1, 0, 3)


@pipeline_def(batch_size=1, seed=5)
def marked(files):
    """A draw for each sample stands for its augmentations."""
    return fn.random.uniform(shape=[2]), fn.readers.file(files=files, random_shuffle=True)[1]


# World size, batch size, policy, and the steps before the checkpoint.
legs = st.tuples(st.integers(1, 4), st.integers(1, 9), st.sampled_from(["partial", "pad", "drop"]), st.integers(0, 6))


@pytest.mark.filterwarnings("ignore:.*too few samples")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@example(samples=53, route=[(2, 6, "pad", 2), (3, 4, "partial", 0)])
@given(samples=st.integers(1, 53), route=st.lists(legs, min_size=2, max_size=3))
def test_any_chain_of_checkpoints_gives_each_sample_once(service, samples, route):
    files = sorted(str(path) for path in service.data_root.glob("train/*/*"))[:samples]
    service.client.register(name := f"marked-{samples}", marked(files))
    want = rows(on_ranks(service.client, 1, name=name, batch_size=samples)[0])
    assert sorted(index for index, _ in want) == list(range(samples))

    seen, state = [], None
    for number, (world_size, batch_size, policy, steps) in enumerate(route, 1):
        options = {"name": name, "batch_size": batch_size, "last_batch": policy}
        batches, state = on_ranks(service.client, world_size, state, None if number == len(route) else steps, **options)
        seen += rows(batches)
        if state["epoch"]:
            break
    assert seen == want[: len(seen)]
    assert samples - len(seen) < (world_size * batch_size if policy == "drop" else 1)


def test_a_state_far_into_a_run_resumes_without_a_replay(client):
    with client.loader("train") as loader:
        loader.set_epoch(2**60)
        want = contents(loader)
        loader.load_state_dict(loader.state_dict() | {"epoch": 2**60, "offset": 48})
        assert contents(loader) == want[6:]


def test_each_for_starts_the_next_epoch(client, two_epochs):
    with client.loader("train") as loader:
        unused, first = iter(loader), iter(loader)
        assert next(first).epoch == 0
        assert contents(loader) == two_epochs[1]
        for overtaken in (unused, first):
            with pytest.raises(feedline.StateError, match="cannot finish its epoch"):
                next(overtaken)
        loader.set_epoch(0)
        assert contents(loader) == two_epochs[0]


def test_set_epoch_within_a_loop_chooses_the_one_after(client, two_epochs):
    with client.loader("train") as loader:
        assert contents(loader.set_epoch(40) or batch for batch in loader) == two_epochs[0]
        assert next(iter(loader)).epoch == 40


def test_a_loaded_place_survives_set_epoch_to_its_epoch_only(client, two_epochs):
    with client.loader("train") as loader:
        state = loader.state_dict() | {"epoch": 1, "offset": 16}
        for epoch, want in ((1, two_epochs[1][2:]), (0, two_epochs[0])):
            loader.load_state_dict(state)
            loader.set_epoch(epoch)
            assert contents(loader) == want
        loader.set_epoch(1)
        assert contents(loader) == two_epochs[1]


def test_a_place_with_too_little_left_for_a_full_step(client):
    with client.loader("train", last_batch="drop") as loader:
        loader.load_state_dict(loader.state_dict() | {"offset": 50})
        assert list(loader) == []
        assert next(iter(loader)).epoch == 1


def test_a_state_brings_its_version_back(client, two_epochs):
    first = client.register("changing", recipe(size=96))["version"]
    with client.loader("changing") as running:
        state = running.state_dict()
        client.register("changing", recipe(size=16))
        with client.loader("changing") as loader:
            assert loader.version != first
            loader.load_state_dict(state)
            assert (loader.version, contents(loader)) == (first, two_epochs[0])
        client.delete("changing", first)
        assert contents(running) == two_epochs[0]
    with client.loader("changing") as loader, pytest.raises(feedline.NotFoundError, match=f"resumed.*{first}"):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"pipeline": "other"}, "from pipeline 'other'"), ({"format": 2}, "format 2"), ({"offset": None}, "'offset'")],
)
def test_a_foreign_state_is_refused(client, change, message):
    with client.loader("train") as loader, pytest.raises(feedline.StateError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


def test_a_readers_own_shards(service, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    clients = [feedline.connect(service.url) for _ in range(2)]
    for shard, client in enumerate(clients):
        client.register("sharded", recipe(size=8, batch_size=13, shard_id=shard, num_shards=2))
    with clients[0].loader("sharded") as one, clients[1].loader("sharded") as other:
        short, long, rotated = list(one), list(other), list(one)
        with pytest.raises(feedline.StateError, match="each rank loads its own"):
            one.load_state_dict(other.state_dict())
    assert (sorted(indices(short)), sorted(indices(long))) == (list(range(26)), list(range(26, 53)))
    assert (len(short), len(long), short[-1].mask.tolist()) == (3, 3, [False])
    assert sorted(indices(rotated)) == list(range(26, 53))
    with pytest.raises(feedline.ArgumentError, match="divide it again"):
        clients[0].loader("sharded", rank=0, world_size=2)


def test_ranks_come_from_the_environment(client, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(feedline.ArgumentError, match="RANK is set and WORLD_SIZE is not"):
        client.loader("train")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with client.loader("train") as loader:
        assert (loader.rank, loader.world_size, len(loader)) == (2, 3, 3)


def test_ranks_come_from_torch_distributed_first(service, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"""if True:
        import sys, feedline, torch.distributed as group
        group.init_process_group("gloo", "file://{tmp_path}/group", rank=int(sys.argv[1]), world_size=2)
        print([int(i) for batch in feedline.connect("{service.url}").loader("train") for i in batch.indices])
        group.barrier()
        group.destroy_process_group()
    """
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank], stdout=subprocess.PIPE) for rank in "01"]
    seen = [index for rank in ranks for index in json.loads(rank.communicate()[0].splitlines()[-1])]
    assert sorted(seen) == list(range(53))
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_a_registered_pipeline_without_a_seed_keeps_0_and_its_version(client):
    unseeded = feedline.pipeline_def(lambda: fn.random.uniform(), batch_size=3)
    ran, new = unseeded(), unseeded()
    ran.run()
    assert client.register("unseeded", ran)["version"] == client.register("unseeded", new)["version"]
    with client.loader("unseeded") as loader:
        assert loader.seed == new.seed == 0 != ran.seed
        assert next(iter(loader))[0].tolist() == new.run()[0].as_array().tolist()


def test_a_list_of_inputs_gets_one_draw_from_the_loaders_seed(client):
    pair = feedline.pipeline_def(lambda: fn.random.uniform([fn.zeros(shape=[2]), fn.ones(shape=[2])]), batch_size=3)
    client.register("pair", pair())
    draws = []
    for seed in (1, 2):
        with client.loader("pair", seed=seed) as loader:
            first, second = (output.tolist() for output in next(iter(loader)))
        assert first == second == pair(seed=seed).run()[0].as_array().tolist()
        draws.append(first)
    assert draws[0] != draws[1]


def test_a_pipeline_without_a_reader_is_endless(client):
    pipeline = feedline.Pipeline(3)
    pipeline.set_outputs(fn.random.uniform())
    assert client.register("endless", pipeline)["samples"] is None
    with client.loader("endless") as loader:
        assert len({value for batch in itertools.islice(loader, 20) for value in batch[0]}) == 60
        with pytest.raises(TypeError, match="endless"):
            len(loader)
