"""Ctrl-C at any point of next(), and loaders in the children of a trainer that is reading."""

import dis
import gc
import json
import random
import subprocess
import sys

import pytest

from tests.harness.service import contents
from tests.support import ROOT


class Interrupter:
    """Raises where a signal's handler could: as the n-th Python function begins, or a C function returns."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, _):
        # A generator that is dropped is called once more, to be closed. No handler runs there.
        begins = event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"
        if (begins or event == "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if self.left == 0:
                raise KeyboardInterrupt


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_interrupt_anywhere_in_next_loses_no_batch_and_no_slot(client, two_epochs, transport):
    def next_with(interrupter):
        gc.disable()  # the finalizer of another test's garbage would swallow the interrupt
        sys.setprofile(interrupter)
        try:
            return next(batches)
        finally:
            sys.setprofile(None)
            gc.enable()

    chance, interrupts = random.Random(0), 0
    with client.loader("train", transport=transport, timeout=60) as loader:
        for _ in range(8):
            loader.set_epoch(0)
            batches = iter(loader)
            for step, want in enumerate(two_epochs[0]):
                try:
                    batch = next_with(Interrupter(chance.randint(1, 400)))
                except KeyboardInterrupt:
                    interrupts += 1
                    assert loader.state_dict()["offset"] == step * loader.batch_size
                    batch = next(batches)
                assert contents([batch]) == [want]
    assert interrupts > 10


def test_an_interrupt_after_the_move_to_the_next_batch_takes_it_back(client, two_epochs, monkeypatch):
    with client.loader("train") as loader:
        batches, advance = iter(loader), loader._position.advance

        def interrupted(*arguments):
            advance(*arguments)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loader._position, "advance", interrupted)
            next(batches)
        assert loader.state_dict()["offset"] == 0 and contents(batches) == two_epochs[0]


FORKING = """
import json, os, sys, feedline
client = feedline.connect(sys.argv[1])

def in_a_child(**options):
    if not (child := os.fork()):
        try:
            with client.loader("train", **options) as loader:
                said = [batch.indices.tolist() for batch in loader], loader.transport, loader.stats()["receiver"]
        except feedline.StateError as error:
            said = str(error)
        print(json.dumps(said), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_a_child()
with client.loader("train") as parent:
    batches = iter(parent)
    for options in ({}, {"transport": "tcp"}, {"transport": "grpc"}, {"helper": False}):
        next(batches)
        in_a_child(**options)
    print(json.dumps([batch.indices.tolist() for batch in batches]))
"""


@pytest.mark.slow
def test_a_child_of_a_trainer_that_is_reading_opens_its_own_loader(service, two_epochs):
    run = subprocess.run([sys.executable, "-c", FORKING, service.url], stdout=subprocess.PIPE, check=True, cwd=ROOT)
    early, *children, refusal, parent = map(json.loads, run.stdout.splitlines())
    want = [indices for indices, *_ in two_epochs[0]]
    assert early == [want, "shm", "this process"]
    assert children == [[want, transport, "a helper process"] for transport in ("shm", "tcp", "grpc")]
    assert "is a fork of one in which a loader or a runner was reading" in refusal
    assert parent == want[4:]
