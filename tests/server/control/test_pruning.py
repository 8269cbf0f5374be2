"""Listing, deleting and pruning versions."""

import contextlib
import datetime
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import feedline
from feedline._core import timing
from feedline_server.control.db.database import Database
from feedline_server.control.uses import IN_USE_SECONDS
from tests.harness.rest import GRAPH, changed, http_for
from tests.harness.service import Service, eventually, feedline_says, indices

pytestmark = pytest.mark.slow

GENERATED = "pipeline-0123456789abcdef"
TAKES_INPUT = {"batch_size": 1, "outputs": ["x"], "nodes": [{"op": "external_source", "name": "x", "outputs": ["x"]}]}
LABELS = {"batch_size": 8, "outputs": ["labels"], "nodes": GRAPH["nodes"][:1]}
TRAINER = """
import os, signal, sys, feedline
batches = iter(feedline.connect(sys.argv[1]).loader("paused", version=sys.argv[2]))
next(batches)
print("reading", flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(scope="module")
def shared(data_root):
    with Service(data_root) as running:
        running.add_worker()
        yield running


def register(service, name, count, graph=LABELS):
    """Over REST, so that no client holds on to them. Oldest first."""
    with http_for(service) as http:
        return [http.put(f"/v1/pipelines/{name}", json=graph | {"seed": i}).json()["version"] for i in range(count)]


@contextlib.contextmanager
def store_of(service, url=None):
    with contextlib.closing(Database(Path(service.folder), url)) as database, database.writing("uses") as db:
        yield database, db


def pass_time(service, url=None, is_heard=True):
    """A day goes by, in which the control plane hears workers or does not."""
    with store_of(service, url) as (database, db):
        uses, clock, versions = database.uses, database.clock, database.versions
        db.execute(uses.update().values(used=uses.c.used - 86400))
        db.execute(versions.update().values(created=versions.c.created - 86400))
        db.execute(clock.update().values(seconds=clock.c.seconds + 86400 * is_heard, moved=clock.c.moved - 86400))


def in_use(service, name):
    return {each["version"] for each in service.client.versions(name) if each["in_use"]}


def left(service, name):
    return [each["version"] for each in service.client.versions(name)][::-1]


def pruned(service, name, **rules):
    return {each["version"] for each in service.client.prune(name, **rules)["deleted"]}


def test_the_rules(shared):
    versions, other = register(shared, "tried", 5), register(shared, "other", 2)
    fresh = shared.client.prune("tried")
    assert not fresh["deleted"] and [each["version"] for each in fresh["in_use"]] == versions[3::-1]
    pass_time(shared)
    assert pruned(shared, "tried", dry_run=True) == set(versions[:4]) and left(shared, "tried") == versions
    assert not pruned(shared, "tried", older_than=datetime.timedelta(days=2))
    assert pruned(shared, "tried", keep=3, older_than=3600) == set(versions[:2])
    assert left(shared, "tried") == versions[2:] and left(shared, "other") == other
    assert pruned(shared, None) >= {*versions[2:4], other[0]} and left(shared, "tried") == versions[4:]
    with store_of(shared) as (database, db):
        stored = {row.version for row in db.execute(database.contents.select())}
    assert stored & set(versions) == {versions[4]}
    with pytest.raises(feedline.ArgumentError, match="'keep' must be"):
        shared.client.prune(keep=0)
    with pytest.raises(feedline.NotFoundError, match="Did you mean 'tried'"):
        shared.client.prune("tride")


def test_a_failed_newest_version_stays_and_so_does_the_ready_one_before_it(shared):
    versions = register(shared, "failing", 2)
    with http_for(shared) as http:
        for root in ("missing", "absent"):
            shared.worker.freeze()
            graph = changed(0, args={"file_root": root})
            versions.append(http.put("/v1/pipelines/failing", json=graph, params={"wait": 0}).json()["version"])
            shared.worker.process.send_signal(signal.SIGCONT)
    eventually(lambda: [each["status"] for each in shared.client.versions("failing")[:2]] == ["failed"] * 2)
    eventually(lambda: pass_time(shared) or not in_use(shared, "failing"))
    assert pruned(shared, "failing") == {versions[0], versions[2]}


def test_a_generated_name_goes_whole_and_only_if_asked(shared):
    old, new = register(shared, GENERATED, 2)
    pass_time(shared)
    with shared.client.loader(GENERATED, version=old):
        eventually(lambda: in_use(shared, GENERATED) == {old})
        assert not pruned(shared, GENERATED, generated=True)
    eventually(lambda: pass_time(shared) or pruned(shared, GENERATED) == {old})
    register(shared, "chosen", 1)
    pass_time(shared)
    assert new in pruned(shared, None, generated=True)
    assert {each["name"] for each in shared.client.pipelines()} & {GENERATED, "chosen"} == {"chosen"}


def test_a_stopped_trainer_keeps_its_version_even_under_an_alias(shared):
    (old,) = register(shared, "paused", 1)
    with http_for(shared) as http:
        shared.worker.freeze()
        alias = http.put("/v1/pipelines/paused", json=LABELS | {"seed": 0}, params={"wait": 0}).json()["version"]
        shared.worker.process.send_signal(signal.SIGCONT)
    eventually(lambda: shared.client.describe("paused", alias)["version"] == old != alias)
    unused, _ = register(shared, "paused", 2, LABELS | {"batch_size": 4})
    with subprocess.Popen([sys.executable, "-c", TRAINER, shared.url, alias], stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline()
            pass_time(shared)
            eventually(lambda: in_use(shared, "paused") == {old})
            assert pruned(shared, "paused") == {unused}
        finally:
            trainer.kill()
    eventually(lambda: pass_time(shared) or pruned(shared, "paused") == {old})


def test_a_program_holds_its_idle_runner_its_loader_without_workers_and_what_it_registered(own_service, monkeypatch):
    monkeypatch.setattr(timing, "HOLD_INTERVAL", 0.2)
    monkeypatch.setattr("feedline._service.holds._renewer", feedline._service.holds._Renewer())
    own_service.add_worker()
    client = feedline.connect(own_service.url)
    own = client.register("held", LABELS | {"batch_size": 2})["version"]
    (run,), (read, unused, _) = register(own_service, "held", 1, TAKES_INPUT), register(own_service, "held", 3)
    with client.runner("held", version=run) as runner, client.loader("held", version=read) as loader:
        own_service.worker.kill()
        pass_time(own_service)
        eventually(lambda: in_use(own_service, "held") == {own, run, read})
        assert pruned(own_service, "held") == {unused}
        own_service.add_worker()
        assert runner(x=np.ones((1, 2)))[0].tolist() == [[1, 1]] and sorted(indices(loader)) == list(range(53))
    eventually(lambda: pass_time(own_service) or (pruned(own_service, "held") and len(left(own_service, "held")) < 3))


def test_time_in_which_no_worker_is_heard_does_not_count(own_service):
    own_service.add_worker()
    versions = register(own_service, "restarted", 2)
    own_service.worker.kill()
    own_service.control.kill()
    pass_time(own_service, is_heard=False)
    own_service.start_control()
    assert not pruned(own_service, "restarted")
    own_service.add_worker()

    def clock():
        with store_of(own_service) as (database, db):
            return db.execute(database.clock.select()).one()

    eventually(lambda: clock().moved > datetime.datetime.now().timestamp() - 3600)
    assert clock().seconds < IN_USE_SECONDS and not pruned(own_service, "restarted")
    pass_time(own_service)
    assert pruned(own_service, "restarted") == {versions[0]}


def test_pending_versions_stay(own_service):
    versions = register(own_service, "waiting", 3)
    pass_time(own_service)
    assert not pruned(own_service, "waiting") and left(own_service, "waiting") == versions


def test_one_replica_knows_what_the_other_has_heard(postgres, data_root):
    settings = {"FEEDLINE_DATABASE_URL": (url := postgres.new_database())}
    with Service(data_root, env=settings) as one, Service(data_root, env=settings) as other:
        one.add_worker()
        read, unused, _ = register(one, "train", 3)
        with one.client.loader("train", version=read):
            pass_time(one, url)
            eventually(lambda: in_use(other, "train") == {read})
            assert pruned(other, "train") == {unused}


def test_a_checkpoint_of_a_pruned_version_resumes_once_it_is_registered_again(shared):
    old, _ = register(shared, "resumed", 1) + register(shared, "resumed", 1, LABELS | {"outputs": ["jpegs"]})
    with shared.client.loader("resumed", version=old) as loader:
        next(batches := iter(loader))
        state, rest = loader.state_dict(), indices(batches)
    eventually(lambda: pass_time(shared) or pruned(shared, "resumed") == {old})
    with (
        shared.client.loader("resumed", ragged=True) as loader,
        pytest.raises(feedline.NotFoundError, match="register it again"),
    ):
        loader.load_state_dict(state)
    register(shared, "resumed", 1)
    with shared.client.loader("resumed") as loader:
        loader.load_state_dict(state)
        assert indices(loader) == rest


def test_the_commands(shared):
    def says(*arguments, status=0):
        return feedline_says(*arguments, status=status, FEEDLINE_CONTROL=shared.url)

    first, second, third = register(shared, "typed", 3)
    pass_time(shared)
    assert re.search(rf"LAST USED.*\n{third} +ready +53 .* no *\n{second}", says("versions", "typed"))
    assert first in says("delete", "typed", "--version", first)
    assert "not a duration" in says("prune", "--older-than", "7", status=2)
    assert not json.loads(says("prune", "typed", "--older-than", "2d", "--json"))["deleted"]
    assert re.search(rf"typed +{second} .* deleted", says("prune", "typed", "--older-than", "12h"))
    assert left(shared, "typed") == [third]
    says("delete", "typed")
    assert "no pipeline is named 'typed'" in says("versions", "typed", status=1)
