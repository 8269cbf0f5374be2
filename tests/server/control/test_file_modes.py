"""Other users of the machine cannot read the registry."""

import contextlib
import errno
import os
from pathlib import Path

import pytest

from feedline_server.control.db.database import Database

FILES = "registry.sqlite", "registry.sqlite-wal", "registry.sqlite-shm"


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}


def test_a_new_registry_and_its_folder_are_private(tmp_path, request):
    umask = os.umask(0)
    request.addfinalizer(lambda: os.umask(umask))
    with contextlib.closing(Database(tmp_path / "state")):
        assert modes(tmp_path) == {"state": 0o700}
        assert modes(tmp_path / "state") == dict.fromkeys(FILES, 0o600)


@pytest.mark.parametrize("mode", [0o644, 0o660], ids=["an earlier release", "fsGroup"])
def test_an_existing_registry_becomes_private_and_its_folder_stays(tmp_path, mode):
    tmp_path.chmod(0o775)
    with contextlib.closing(Database(tmp_path)):  # which keeps the log, as a killed control plane does
        for name in FILES:
            (tmp_path / name).chmod(mode)
        Database(tmp_path).close()
        assert modes(tmp_path) == dict.fromkeys(FILES, 0o600)
    assert tmp_path.stat().st_mode & 0o777 == 0o775


def test_another_users_registry_opens_with_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    Database(tmp_path).close()
    (tmp_path / FILES[0]).chmod(0o660)
    monkeypatch.setattr(Path, "chmod", refuse)
    Database(tmp_path).close()
    assert f"other users can open {tmp_path / FILES[0]}" in caplog.text
