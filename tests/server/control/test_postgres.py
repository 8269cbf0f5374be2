"""Control planes that share nothing but a real PostgreSQL database."""

import concurrent.futures
import contextlib
import os
import signal
import sys

import psycopg
import pytest

import feedline
from feedline_server.control import registry
from feedline_server.control.db.database import Database
from feedline_server.control.registrar import Registrar
from feedline_server.control.submission import Submission
from feedline_server.data.listing.listing import ListingBuilder
from feedline_server.data.listing.snapshot import dump_snapshot
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.harness.postgres import PASSWORD
from tests.harness.rest import GRAPH, changed, http_for
from tests.harness.service import Daemon, Service, contents, eventually
from tests.support import recipe

# Spelled alike in a URL and outside one.
SECRET = "sesame"
assert SECRET in PASSWORD


def replica(data_root, url):
    return Service(data_root, env={"FEEDLINE_DATABASE_URL": url})


@pytest.fixture
def url(postgres):
    """Its defaults are the least helpful that an administrator could have chosen."""
    url = postgres.new_database("LATIN1")
    with psycopg.connect(url) as connection:
        for setting in ("default_transaction_isolation = serializable", "synchronous_commit = off"):
            connection.execute(f"ALTER DATABASE {connection.info.dbname} SET {setting}")
    return url


@pytest.fixture
def replicas(data_root, url):
    with replica(data_root, url) as one, replica(data_root, url) as other:
        yield one, other


@contextlib.contextmanager
def holding_up(url, statement):
    """Keep the statement's locks for the block, which gets a function that waits until sessions queue for locks."""
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    with psycopg.connect(url) as holder, psycopg.connect(url, autocommit=True) as watcher:
        holder.execute(statement)
        yield lambda count: eventually(lambda: watcher.execute(waiting).fetchone() == (count,))
        holder.rollback()


@pytest.mark.slow
def test_replicas_start_at_once_on_an_empty_database(url, tmp_path):
    with contextlib.ExitStack() as stack:
        with holding_up(url, "CREATE TABLE alembic_version ()") as until_waiting:
            arguments = "control", "--port", 0, "--state-dir", tmp_path / "state", "--database-url", url
            daemons = [stack.enter_context(Daemon(*arguments)) for _ in range(2)]
            until_waiting(2)
        for daemon in daemons:
            assert feedline.connect(daemon.wait_for(r"serving at (\S+);")[1]).pipelines() == []
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_what_one_replica_is_told_the_other_knows(replicas, url, two_epochs):
    one, other = replicas
    one.add_worker()
    eventually(lambda: [worker["address"] for worker in other.client.workers()] == [one.address])
    with http_for(other) as http:
        created = http.put("/v1/pipelines/train", content=recipe(size=96).serialize())
        refused = http.put("/v1/pipelines/train", json=changed(0, args={"file_root": "猫"}))
        unknown = [http.get(f"/v1/pipelines/{path}") for path in ("猫", "a%00", "train/versions")]
    assert (created.status_code, refused.status_code) == (201, 422) and "猫 does not exist" in refused.json()["detail"]
    assert [response.status_code for response in unknown] == [404, 404, 200]
    assert one.client.describe("train") == created.json() == one.client.register("train", recipe(size=96), refresh=True)

    # The snapshot went in through the first, and a new worker can get it only through the second.
    one.control.kill()
    one.worker.kill()
    other.add_worker()
    eventually(lambda: [worker["address"] for worker in other.client.workers()] == [other.address])
    with other.client.loader("train") as loader:
        assert contents(loader) == two_epochs[0]
    other.client.delete("train")
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT count(*) FROM contents").fetchone() == (0,)


@pytest.mark.slow
def test_ranks_that_register_at_once_through_two_replicas_get_one_version(replicas, url):
    with concurrent.futures.ThreadPoolExecutor(16) as ranks:
        with holding_up(url, "LOCK TABLE contents") as until_waiting:
            answers = [ranks.submit(service.client.register, "race", GRAPH) for service in replicas * 8]
            until_waiting(16)
        replicas[0].add_worker()
        assert len({answer.result()["version"] for answer in answers}) == 1


@pytest.mark.slow
def test_a_replica_that_freezes_in_a_write_does_not_block_the_other_for_good(replicas, url):
    one, other = replicas
    with concurrent.futures.ThreadPoolExecutor() as pool, http_for(one) as frozen, http_for(other) as http:
        try:
            with holding_up(url, "LOCK TABLE contents") as until_waiting:
                interrupted = pool.submit(frozen.put, "/v1/pipelines/interrupted", json=GRAPH)
                until_waiting(1)
                one.control.freeze()
            assert http.put("/v1/pipelines/later", json=GRAPH).status_code == 202
        finally:
            one.control.process.send_signal(signal.SIGCONT)
        assert interrupted.result().status_code == 503
    assert [pipeline["name"] for pipeline in one.client.pipelines()] == ["later"]


@pytest.mark.slow
def test_an_outage_is_a_503_that_loses_nothing_and_heals(postgres, url, data_root, two_epochs):
    with replica(data_root, url) as service, http_for(service) as http:
        service.add_worker()
        before = service.client.register("train", recipe(size=96))
        with service.client.loader("train") as loader, postgres.down():
            refusals = [http.put("/v1/pipelines/new", json=GRAPH), http.delete("/v1/pipelines/train")]
            refusals += [http.get(path) for path in ("/v1/pipelines", "/v1/workers", "/readyz", "/metrics")]
            assert http.get("/healthz").status_code == 200
            assert contents(loader) == two_epochs[0]
            service.worker.wait_for("will keep trying the control plane: the registry")
        for refusal in refusals:
            assert (refusal.status_code, refusal.json()["error"]) == (503, "UnavailableError")
            assert f"(PostgreSQL at 127.0.0.1:{postgres.port}/registry" in refusal.text and SECRET not in refusal.text
        assert service.client.describe("train") == before
        assert service.client.register("new", GRAPH)["samples"] == 53  # so the worker is back
        assert "cannot be used" in service.control.log and "Traceback" not in service.control.log
        assert SECRET not in service.control.log + service.worker.log


@pytest.mark.slow
def test_a_server_that_takes_connections_but_never_answers_is_a_503_too(postgres, url, data_root):
    with replica(data_root, url) as service, http_for(service) as http:
        with postgres.paused():
            refusal = http.get("/readyz")
        assert refusal.status_code == 503 and "timeout" in refusal.json()["detail"]
        assert http.put("/v1/pipelines/train", json=GRAPH).status_code == 202


@pytest.mark.slow
def test_a_registration_that_was_answered_survives_a_crash_of_the_database(postgres, url, data_root):
    with replica(data_root, url) as service, http_for(service) as http, psycopg.connect(url, autocommit=True) as db:
        # Left running, this process would soon write out even a commit that had not waited for the disk.
        (writer,) = db.execute("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'").fetchone()
        os.kill(writer, signal.SIGSTOP)
        try:
            answered = http.put("/v1/pipelines/kept", json=GRAPH).json()
        finally:
            os.kill(writer, signal.SIGKILL)
            postgres.crash()
            postgres.start()
        assert service.client.describe("kept") == answered


@pytest.mark.slow
def test_the_servers_full_disk_is_a_507(url, data_root):
    with replica(data_root, url) as service, http_for(service) as http, psycopg.connect(url, autocommit=True) as db:
        db.execute("CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'")
        for table in ("contents", "workers"):
            db.execute(f"CREATE TRIGGER no_room BEFORE INSERT ON {table} EXECUTE FUNCTION no_room()")
        service.add_worker()
        refusal = http.put("/v1/pipelines/train", json=GRAPH)
        assert refusal.status_code == 507 and "no room to write" in refusal.text
        assert service.client.pipelines() == []
        db.execute("DROP FUNCTION no_room CASCADE")
        assert service.client.register("train", GRAPH)["samples"] == 53


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
def test_a_snapshot_is_read_in_pieces(postgres, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_PIECE_BYTES", 100)
    with contextlib.closing(Database(tmp_path, postgres.new_database(encoding))) as database:
        (listing := ListingBuilder()).add("0.jpg", 0, 100)
        pipelines, snapshot = registry.Registry(database), dump_snapshot([listing.finish()])
        registrar = Registrar(database, pipelines)
        version = registrar.register("train", Submission.of(CheckedGraph(GRAPH)), refresh=False).version
        with pytest.raises(feedline.StateError, match="lists 0 readers, and the pipeline has 1"):
            registrar.complete(version, dump_snapshot([]))
        registrar.complete(version, snapshot)
        assert pipelines.snapshot(version) == snapshot and len(snapshot) > 300
        assert pipelines.describe("train", None)["status"] == "ready"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [("open", "shut", "password authentication failed"), ("/registry", "/other", "does not exist")],
)
def test_a_database_that_cannot_be_opened_is_named_without_its_password(url, right, wrong, cause):
    with Daemon("control", "--port", 0, "--database-url", url.replace(right, wrong)) as daemon:
        assert daemon.process.wait(120) == 1
        (line,) = daemon.log.splitlines()
    assert "cannot open PostgreSQL at 127.0.0.1" in line and cause in line and SECRET not in line


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:sesame@127.0.0.1/db",
        "password=sesame",
        "postgresql://me:open@sesame@127.0.0.1/db",
        "postgresql://me:1/sesame@127.0.0.1/db",
        "postgresql://me:1?sesame@127.0.0.1/db",
        "postgresql://me:sesame%@127.0.0.1/db",
        "postgresql://me:sesame%ff@127.0.0.1/db",
        "postgresql://me:sesame/db",
        "postgresql://127.0.0.1/db?pasword=sesame",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url, tmp_path):
    with pytest.raises(feedline.ArgumentError, match="--database-url must look like") as refusal:
        Database(tmp_path, url)
    assert SECRET not in str(refusal.value)


def test_a_missing_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(feedline.ArgumentError, match="the extra 'postgres'"):
        Database(tmp_path, "postgresql://127.0.0.1/db")
