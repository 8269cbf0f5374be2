"""The ranks of one job read one version with one seed, and two jobs are never taken for one."""

import json
import os
import secrets
import subprocess
import sys

import pytest

import feedline
from feedline._core.warning import warn_once
from feedline._service.job import claimant
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.ports import free_port
from tests.harness.service import Service
from tests.support import ROOT

RANK = """if True:
    import json, sys, feedline
    from tests.harness.numbered import numbered, values
    url, name, seed = sys.argv[1:]
    print(flush=True)
    sys.stdin.read()
    client = feedline.connect(url)
    try:
        client.register(name, numbered(name, int(seed)))
        print(json.dumps(values(client.loader(name))))
    except feedline.StateError as error:
        print(json.dumps(str(error)))
"""
TORCHRUN = {"MASTER_ADDR": "node-1", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
TENSORFLOW = {"cluster": {"worker": ["node-1:2222", "node-2:2222"]}, "task": {"type": "worker", "index": 0}}
SLURM = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    tokens = {"FEEDLINE_TOKEN": "w" * 32, "FEEDLINE_READ_TOKEN": "r" * 32}
    with Service(tmp_path_factory.mktemp("jobs"), env=tokens, token="w" * 32) as running:
        running.add_worker()
        yield running


@pytest.fixture(autouse=True)
def _patient_reports(monkeypatch):
    """A loader goes on unchecked if the control plane is slow, as it can be on a busy machine."""
    monkeypatch.setattr("feedline._loader.rank._REPORT_SECONDS", 60)


@pytest.fixture
def name(service, monkeypatch):
    """Of a job, of its pipeline and of its folder of 40 samples."""
    monkeypatch.setenv("FEEDLINE_JOB", name := secrets.token_hex(4))
    monkeypatch.setenv("FEEDLINE_TOKEN", "w" * 32)
    write_arrays(service.data_root / name, 40)
    return name


class Rank:
    """A process that has started, and does its work when it is called."""

    def __init__(self, service, name, rank, seed=7, **variables):
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} | variables
        command = [sys.executable, "-c", RANK, service.url, name, str(seed)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=ROOT
        )
        self._process.stdout.readline()

    def __call__(self):
        return json.loads(self._process.communicate(b"")[0])


def tf_config(**changes):
    return {"TF_CONFIG": json.dumps(TENSORFLOW | changes)}


def opened(service, name, rank, pipeline=None, **options):
    client = feedline.connect(service.url)
    if pipeline:
        client.register(name, pipeline)
    return client.loader(name, rank=rank, world_size=2, **options)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"seed": 8}, {}, "seed 7.*seed 8.*one seed"),
        ({}, {"seed": 8}, "seed 7.*seed 8.*one seed"),
        ({}, {"batch_size": 5}, "batch_size 4.*batch_size 5"),
        ({}, {"last_batch": "drop"}, "'partial'.*'drop'"),
        ({"shuffle_after_epoch": True}, {}, "graphs differ"),
    ],
)
def test_ranks_that_differ_are_refused_with_both_named(service, name, change, options, words):
    with opened(service, name, 0, numbered(name)) as first:
        with pytest.raises(feedline.StateError, match=words) as refusal:
            opened(service, name, 1, numbered(name, **change), **options)
        assert f"rank 0 has version {first.version}" in str(refusal.value)
        assert f"rank 1 has version {service.client.describe(name)['version']}" in str(refusal.value)
        with opened(service, name, 1, numbered(name)) as second:
            assert sorted(values(first) + values(second)) == list(range(40))


def test_ranks_settle_on_one_version_each_time_they_open(service, name, monkeypatch):
    for count in (40, 48):
        with opened(service, name, 0, numbered(name)) as first:
            write_arrays(service.data_root / name, count + 8)
            newer = service.client.register(name, numbered(name))["version"]
            with pytest.raises(feedline.StateError, match="same version="):
                opened(service, name, 1, version=newer)
            with feedline.connect(service.url, token="r" * 32).loader(name, rank=1, world_size=2) as second:
                assert sorted(values(first) + values(second)) == list(range(count))


def test_loaders_are_matched_in_the_order_of_their_opening(service, name):
    service.client.register(name, numbered(name))
    opened(service, name, 0, seed=1).close()
    service.client.loader(name, world_size=1, seed=99).close()
    for rank, seed in ((0, 2), (1, 1), (1, 2), (1, 3), (0, 3)):
        opened(service, name, rank, seed=seed).close()


def test_a_rank_is_warned_of_what_only_it_can_see(service, name, caplog):
    write_arrays(service.data_root / name, 41)
    with opened(service, name, 1, numbered(name)) as loader:
        next(iter(loader))
        loader.set_epoch(0)
        assert len(values(loader)) == 20 and "one row of padding" in caplog.text
        next(iter(loader))
        assert "different epochs" not in caplog.text
        next(iter(loader))
        assert "different epochs" in caplog.text


def test_ranks_must_load_the_same_state(service, name):
    with opened(service, name, 0, numbered(name)) as first, opened(service, name, 1) as second:
        first.load_state_dict(state := first.state_dict() | {"offset": 8})
        with pytest.raises(feedline.StateError, match=r"offset 8.*offset 16.*same state"):
            second.load_state_dict(state | {"offset": 16})
        second.load_state_dict(state)
        assert len(set(values(first) + values(second))) == 32


def test_a_state_that_only_one_rank_loads_is_noticed(service, name, caplog):
    with opened(service, name, 0, numbered(name)) as first, opened(service, name, 1) as second:
        first.load_state_dict(first.state_dict() | {"seed": 9})
        values(first)
        with pytest.raises(feedline.StateError, match=r"seed 9.*seed 7.*same state on every rank"):
            values(second)
    service.client.register(other := f"{name}-2", numbered(name))
    with opened(service, other, 0) as first, opened(service, other, 1) as second:
        next(iter(first))
        first.load_state_dict(first.state_dict() | {"epoch": 3, "offset": 8})
        values(first), values(second)
        assert f"rank 0 began to read '{other}' in epoch 3 at 8, and rank 1 in epoch 0 at 0" in caplog.text


def test_a_jobs_shards_keep_their_seeds_and_share_one_listing(service, name):
    seen = []
    for shard in range(2):
        client = feedline.connect(service.url)
        client.register(name, numbered(name, 12 + shard, shard_id=shard, num_shards=2))
        with client.loader(name) as loader:
            seen += values(loader)
        write_arrays(service.data_root / name, 50)
    assert sorted(seen) == list(range(40))


def test_other_jobs_and_unnamed_ones_in_other_processes_bind_nobody(service, name, monkeypatch):
    opened(service, name, 0, numbered(name, 1)).close()
    monkeypatch.setenv("FEEDLINE_JOB", "another")
    opened(service, name, 1, numbered(name, 2)).close()
    monkeypatch.delenv("FEEDLINE_JOB")
    with opened(service, name, 0, numbered(name, 3)):
        assert len(Rank(service, name, 1, seed=4)()) == 20


@pytest.fixture
def unnamed(name, monkeypatch):
    """The same, in a process that nothing names a job for."""
    monkeypatch.delenv("FEEDLINE_JOB")
    return name


def test_unnamed_ranks_in_one_process_need_one_seed(service, unnamed):
    opened(service, unnamed, 0, numbered(unnamed, 12)).close()
    with pytest.raises(feedline.StateError, match=r"seed 12.*seed 13.*one seed"):
        opened(service, unnamed, 1, numbered(unnamed, 13))
    with opened(service, unnamed, 1, seed=1), pytest.raises(feedline.StateError, match=r"seed 1,.*seed 2,"):
        opened(service, unnamed, 0, seed=2)


def test_unnamed_ranks_settle_on_a_version_only_while_both_are_open(service, unnamed, caplog):
    with opened(service, unnamed, 0, numbered(unnamed)) as first:
        write_arrays(service.data_root / unnamed, 48)
        with opened(service, unnamed, 1, numbered(unnamed)) as second:
            assert sorted(values(first) + values(second)) == list(range(40))
    assert f"is read at version {first.version}" in caplog.text
    (closed := opened(service, unnamed, 0, numbered(unnamed))).close()
    write_arrays(service.data_root / unnamed, 56)
    with pytest.raises(feedline.StateError, match=f"rank 0 has version {closed.version}"):
        opened(service, unnamed, 1, numbered(unnamed))


@pytest.mark.parametrize(
    "openings",
    [
        [(0, 2, 1), (1, 2, 1), (0, 2, 2), (1, 2, 2)],
        [(0, 2, 1), (0, 2, 2), (0, 2, 3), (1, 2, 3), (1, 2, 4)],
        [(0, 2, 1), (0, 2, 2), (1, 2, 1), (1, 2, 2)],
        [(1, 2, 1), (1, 2, 2), (0, 2, 3), (1, 2, 3)],
        [(0, 2, 1), (1, 3, 2), (0, 1, 3)],
    ],
    ids=["a sweep", "a sweep of rank 0", "two loaders a rank", "rank 1 of jobs elsewhere", "other world sizes"],
)
def test_unnamed_jobs_in_one_process_are_kept_apart(service, unnamed, openings):
    service.client.register(unnamed, numbered(unnamed))
    for rank, world_size, seed in openings:
        with service.client.loader(unnamed, rank=rank, world_size=world_size, seed=seed) as loader:
            assert loader.seed == seed


def test_an_unnamed_sweep_reads_the_data_as_it_is_at_each_run(service, unnamed):
    with opened(service, unnamed, 0, numbered(unnamed)):
        write_arrays(service.data_root / unnamed, 48)
        with opened(service, unnamed, 0, numbered(unnamed)) as first, opened(service, unnamed, 1) as second:
            assert sorted(values(first) + values(second)) == list(range(48))


@pytest.mark.parametrize("seeds", [(7, 7), (12, 13)])
def test_ranks_under_names_of_their_own_are_compared(service, name, seeds):
    first, second = (opened(service, f"{name}-{rank}", rank, numbered(name, seeds[rank])) for rank in range(2))
    with first, second:
        seen = values(first)
        if seeds[0] == seeds[1]:
            assert sorted(seen + values(second)) == list(range(40))
        else:
            with pytest.raises(feedline.StateError, match=f"seed 12.*seed 13.*'{name}-0'.*same names"):
                values(second)


def test_ranks_may_overtake_each_other_from_name_to_name(service, name):
    seen = []
    for rank, seed in ((0, 1), (1, 1), (1, 2), (0, 2)):
        with opened(service, f"{name}-{seed}", rank, numbered(name, seed)) as loader:
            seen += values(loader)
    assert sorted(seen) == sorted([*range(40)] * 2)


def in_step(*loaders):
    return values(batch for step in zip(*loaders, strict=True) for batch in step)


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_rank_that_has_looked_at_a_batch_alone_is_refused(service, name, epochs_before):
    with opened(service, name, 0, numbered(name)) as first, opened(service, name, 1) as second:
        for _ in range(epochs_before):
            in_step(first, second)
        next(iter(first))
        with pytest.raises(feedline.StateError, match=f"epoch {epochs_before + 1}.*epoch {epochs_before}.*set_epoch"):
            in_step(first, second)


def test_a_rank_that_has_taken_a_whole_pass_alone_is_noticed(service, name, caplog):
    with opened(service, name, 0, numbered(name)) as first, opened(service, name, 1) as second:
        values(first)
        in_step(first, second)
    assert f"rank 0 is a whole pass over '{name}' ahead" in caplog.text


@pytest.mark.parametrize("case", ["all look", "one looks and goes back", "one passes", "one leaves", "unshuffled"])
def test_ranks_that_stay_in_one_epoch_go_on(service, name, case, caplog):
    graph = numbered(name).to_dict()
    graph["nodes"][0]["args"]["random_shuffle"] = case != "unshuffled"
    with opened(service, name, 0, graph) as first, opened(service, name, 1) as second:
        for number in range(1, 4):
            values(first) if case == "one passes" else next(iter(first))
            if case in ("all look", "one leaves"):
                next(iter(second)) if case == "all look" else values(second)
            if case == "one looks and goes back":
                first.set_epoch(number - 1)
            if case in ("one passes", "one leaves"):
                first.set_epoch(10 * number), second.set_epoch(10 * number)
            assert sorted(in_step(first, second)) == list(range(40))
    assert "a whole pass" not in caplog.text


def test_rank_0_may_evaluate_alone(service, name, caplog):
    service.client.register(name, numbered(name))
    service.client.register(f"{name}-val", numbered(name, 8))
    first, second = (opened(service, name, rank) for rank in range(2))
    alone = [opened(service, name, 0, batch_size=5), opened(service, f"{name}-val", 0)]
    alone.append(service.client.loader(f"{name}-val", world_size=1))
    for _ in range(3):
        assert [len(values(loader)) for loader in alone] == [20, 20, 40]
        assert sorted(in_step(first, second)) == list(range(40))
    assert "lost" not in caplog.text


def test_every_rank_hears_of_a_row_of_padding_and_the_mask_leaves_it_out(service, name, caplog):
    write_arrays(service.data_root / name, 41)
    with opened(service, name, 0, numbered(name)) as first, opened(service, name, 1) as second:
        seen = values(first)
        assert "one row of padding" in caplog.text
        assert sorted(seen + values(second)) == list(range(41))


def test_a_job_of_one_rank_never_takes_anothers_listing(service, name):
    first, second = (Rank(service, name, 0, WORLD_SIZE="1") for _ in range(2))
    assert len(first()) == 40
    write_arrays(service.data_root / name, 48)
    assert len(second()) == 48


def test_the_next_run_under_the_same_name_starts_afresh(service, name):
    assert len(Rank(service, name, 0, seed=12)()) == 20
    assert "one seed" in Rank(service, name, 1, seed=13)()
    for count, order in ((48, (1, 0)), (56, (0, 1))):
        write_arrays(service.data_root / name, count)
        seen = Rank(service, name, order[0], seed=count)()
        write_arrays(service.data_root / name, count + 4)
        assert sorted(seen + Rank(service, name, order[1], seed=count)()) == list(range(count))


def test_a_run_agrees_even_after_one_that_died_as_it_started(service, name):
    Rank(service, name, 0)()
    ranks = [Rank(service, name, rank) for rank in (1, 0)]
    write_arrays(service.data_root / name, 48)
    seen = sorted(value for rank in ranks for value in rank())
    assert seen in (list(range(40)), list(range(48)))


@pytest.mark.parametrize(
    ("one", "other", "are_one_job"),
    [
        (TORCHRUN, TORCHRUN | {"GROUP_RANK": "1", "LOCAL_RANK": "3"}, True),
        (TORCHRUN | SLURM, TORCHRUN | SLURM | {"SLURM_STEP_ID": "1"}, True),
        (SLURM, SLURM | {"SLURM_PROCID": "5"}, True),
        (SLURM | {"FEEDLINE_JOB": "a"}, TORCHRUN | {"FEEDLINE_JOB": "a"}, True),
        (TORCHRUN, TORCHRUN | {"MASTER_PORT": "29501"}, False),
        (TORCHRUN, TORCHRUN | {"MASTER_ADDR": "node-2"}, False),
        (TORCHRUN, TORCHRUN | {"TORCHELASTIC_RUN_ID": "7f"}, False),
        (TORCHRUN, TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "1"}, False),
        (TORCHRUN | SLURM, TORCHRUN | SLURM | {"SLURM_JOB_ID": "82"}, False),
        (TORCHRUN | SLURM, TORCHRUN | SLURM | {"MASTER_PORT": "29501"}, False),
        (TORCHRUN | {"MASTER_ADDR": "localhost"}, TORCHRUN | {"MASTER_ADDR": "localhost"}, False),
        (SLURM, SLURM | {"SLURM_STEP_ID": "1"}, False),
        (tf_config(), tf_config(task={"type": "worker", "index": 1}), True),
        (tf_config(), tf_config(cluster={"worker": ["node-1:2223", "node-2:2223"]}), False),
        (tf_config(cluster={"chief": ["localhost:1"]}), tf_config(cluster={"chief": ["localhost:1"]}), False),
        (SLURM, SLURM | {"SLURM_RESTART_COUNT": "1"}, False),
        (SLURM | {"FEEDLINE_JOB": "a"}, SLURM | {"FEEDLINE_JOB": "b"}, False),
    ],
)
def test_what_launchers_say_on_two_hosts(one, other, are_one_job, monkeypatch):
    def job(variables, host):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return claimant(0, 2)["job"]

    assert (job(one, "node-1") == job(other, "node-2")) == are_one_job


@pytest.mark.frameworks
@pytest.mark.parametrize("launcher", ["torchrun", "group", "jax"])
def test_real_launchers_name_the_job(service, name, launcher, tmp_path, monkeypatch):
    monkeypatch.delenv("FEEDLINE_JOB")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    start = {
        "torchrun": "rank = int(os.environ['RANK'])",
        "group": f"import torch.distributed as d; d.init_process_group('gloo', 'file://{tmp_path}/g', None, 2, rank)",
        "jax": f"import jax; jax.distributed.initialize('127.0.0.1:{free_port()}', 2, rank)",
    }
    (script := tmp_path / "rank.py").write_text(f"""if True:
        import os, sys, feedline
        rank = int(sys.argv[1])
        {start[launcher]}
        try:
            feedline.connect("{service.url}").loader("{name}", seed=12 + rank).close()
        except feedline.StateError:
            print("refused")
        {"d.barrier(); d.destroy_process_group()" if launcher == "group" else ""}
    """)
    service.client.register(name, numbered(name))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    commands = [[sys.executable, script, rank] for rank in "01"]
    commands = [[*torchrun, f"--master-port={free_port()}", script, "0"]] if launcher == "torchrun" else commands
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    assert "".join(process.communicate()[0] for process in processes).count("refused") == 1


@pytest.mark.frameworks
def test_a_dataloaders_workers_leave_the_groups_connection_alone(monkeypatch):
    script = """if True:
        import torch, torch.distributed as d
        from feedline._service.job import claimant
        d.init_process_group("gloo", rank=0, world_size=1)
        jobs = lambda _: {claimant(0, 2)["job"] for _ in range(300)}
        own = jobs(None)
        seen = set().union(*torch.utils.data.DataLoader(range(4), num_workers=4, collate_fn=jobs, timeout=60))
        assert len(seen) == 1 and jobs(None) == own
    """
    monkeypatch.delenv("FEEDLINE_JOB", raising=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | variables)


@pytest.mark.frameworks
@pytest.mark.parametrize("epochs", [1, None])
def test_tensorflow_ranks_must_open_equally_many_iterators(tf, service, name, epochs):
    from feedline.plugin.tf import FeedlineDataset

    def read(datasets):
        return sorted(value for dataset in datasets for batch in dataset.take(50) for value in batch[:, 0].numpy())

    write_arrays(service.data_root / name, 400)
    service.client.register(name, numbered(name))
    for lookers in (2, 1):
        ranks = [FeedlineDataset(name, service=service.url, epochs=epochs, rank=r, world_size=2) for r in range(2)]
        for dataset in ranks[:lookers]:
            next(iter(dataset))
        if lookers == 2:
            assert read(ranks) == list(range(400))
    with pytest.raises(tf.errors.OpError, match=r"StateError: .*rank 0 .* epoch 1.*rank 1 .* epoch 0.*set_epoch"):
        read(ranks)
    for dataset in ranks:
        dataset.set_epoch(5)
    assert read(ranks) == list(range(400))


@pytest.mark.frameworks
def test_a_tensorflow_rank_without_a_service_is_warned(service, name, caplog):
    from feedline.plugin.tf import FeedlineDataset

    warn_once.cache_clear()
    write_arrays(service.data_root / name, 400)
    dataset = FeedlineDataset(numbered(service.data_root / name), epochs=1, rank=0, world_size=2)
    list(dataset), next(iter(dataset))
    assert "different epochs" not in caplog.text
    next(iter(dataset))
    assert "different epochs" in caplog.text


@pytest.mark.frameworks
def test_plugins_hold_ranks_to_one_seed_and_read_what_the_process_registered(service, name):
    from feedline.plugin.pytorch import DALIGenericIterator
    from feedline.plugin.tf import FeedlineDataset

    DALIGenericIterator(numbered(name, 12), ["x"], service=service.url, rank=0, world_size=2).close()
    with pytest.raises(feedline.StateError, match="one seed"):
        FeedlineDataset(numbered(name, 13), service=service.url, rank=1, world_size=2)

    write_arrays(service.data_root / f"{name}-other", 8, base=9000)
    service.client.register(name, numbered(name))
    stranger = f"""if True:
        import feedline, tests.harness.numbered as n
        feedline.connect("{service.url}").register("{name}", n.numbered("{name}-other"))
    """
    subprocess.run([sys.executable, "-c", stranger], check=True, cwd=ROOT)
    with DALIGenericIterator(name, ["x"], service=service.url) as iterator:
        assert len(iterator) == 10
    assert len(FeedlineDataset(name, service=service.url, epochs=1)) == 10

    (mine := feedline.connect(service.url)).register(name, numbered(name))
    service.client.delete(name)
    service.client.register(name, numbered(name, 8).to_dict() | {"batch_size": 5})
    with DALIGenericIterator(name, ["x"], service=mine) as iterator:
        assert len(iterator) == 10
    dataset = FeedlineDataset(name, service=mine, epochs=1)
    assert (len(dataset), dataset.seed) == (10, 7)
