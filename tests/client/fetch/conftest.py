import itertools
import sys

import pytest

from feedline import Pipeline, fn
from feedline._service.worker_ranking import Preference
from tests.harness.numbered import numbered, write_arrays
from tests.harness.service import Service

FAULTY_WORKER = [sys.executable, "-m", "tests.client.fetch.faulty_worker"]


class Pair(Service):
    """A sound worker, and a faulty one that has its own copy of the data, and little memory."""

    def __init__(self, folder):
        super().__init__(folder / "sound")
        self.roots, self._fault_file = [folder / "sound", folder / "faulty"], folder / "fault"
        self._numbers = itertools.count()
        self.set_fault("")
        for root in self.roots:
            write_arrays(root / "set", 40)

    def start(self):
        allowed = "--allow-package", "tests"
        self.sound = self.add_worker("cpu", *allowed)
        self.data_root, env = self.roots[1], {"FAULT_FILE": str(self._fault_file)}
        self.faulty = self.add_worker("cpu", *allowed, "--memory", "100MiB", env=env, program=FAULTY_WORKER)

    def set_fault(self, name):
        """A link names it, since a file that a user's module reads would become part of the version."""
        (new := self._fault_file.with_suffix(".new")).symlink_to(name or "none")
        new.replace(self._fault_file)

    def register(self, pipeline=None):
        """Under a new name, so that no worker has loaded it."""
        self.client.register(name := f"pipeline-{next(self._numbers)}", pipeline or numbered("set"))
        return name

    def register_echo(self):
        pipeline = Pipeline(4)
        pipeline.set_outputs(fn.external_source(name="x"))
        return self.register(pipeline)


@pytest.fixture(scope="module")
def running_pair(tmp_path_factory):
    with Pair(tmp_path_factory.mktemp("pair")) as running:
        running.start()
        yield running


@pytest.fixture
def pair(running_pair, monkeypatch):
    """Callers rank the faulty worker first, and see only those that are not `hidden`."""
    ranked, running_pair.hidden = Preference.ranked, []

    def faulty_first(preference, workers):
        shown = [address for address in ranked(preference, workers) if address not in running_pair.hidden]
        return sorted(shown, key=lambda address: address != running_pair.faulty.address)

    monkeypatch.setattr(Preference, "ranked", faulty_first)
    yield running_pair
    running_pair.set_fault("")
