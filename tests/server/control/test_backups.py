"""The manual's ways to back a store up and to restore it."""

import re
import subprocess
import sys

import pytest

from tests.harness.service import Service, contents
from tests.support import ROOT, recipe

pytestmark = pytest.mark.slow


def paused_training(service):
    """A checkpoint, and the batches that follow it."""
    service.add_worker()
    service.client.register("train", recipe(size=96))
    with service.client.loader("train") as loader:
        batches = iter(loader)
        next(batches)
        return loader.state_dict(), contents(batches)


def resumed(service, state):
    service.add_worker()
    with service.client.loader("train") as loader:
        loader.load_state_dict(state)
        return contents(loader)


def test_a_checkpoint_resumes_from_a_copy_of_sqlite_in_use(own_service, data_root, tmp_path):
    state, rest = paused_training(own_service)
    (code,) = re.findall(r'python -c "(.+)"', (ROOT / "docs/operations/maintenance.md").read_text(encoding="utf-8"))
    copy = tmp_path / "registry.sqlite"
    code = code.replace("/tmp/copy.sqlite", str(copy)).replace("/var/lib/feedline", own_service.folder)
    subprocess.run([sys.executable, "-c", code], check=True)
    assert copy.stat().st_mode & 0o777 == 0o600
    own_service.close()
    with Service(data_root, state_from=copy) as restored:
        assert resumed(restored, state) == rest


def test_a_checkpoint_resumes_from_a_dump_of_postgres(postgres, data_root):
    old, new = postgres.new_database(), postgres.new_database()
    with Service(data_root, env={"FEEDLINE_DATABASE_URL": old}) as service:
        state, rest = paused_training(service)
        dump = subprocess.run(
            [postgres.programs / "pg_dump", "--no-owner", old], check=True, capture_output=True
        ).stdout
    subprocess.run([postgres.programs / "psql", "-v", "ON_ERROR_STOP=1", new], input=dump, check=True)
    with Service(data_root, env={"FEEDLINE_DATABASE_URL": new}) as restored:
        assert resumed(restored, state) == rest
