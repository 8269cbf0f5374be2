"""Random faults against a fleet, while trainers check each batch against an undisturbed run.

python -m tests.harness.soak --faults 500 --seed 7
"""

import argparse
import concurrent.futures
import json
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest

import feedline
from tests.harness.service import Service, contents, eventually
from tests.support import make_dataset, recipe

EPOCHS = 3
WORKERS = 3
# For each rank.
OPTIONS = [
    {"transport": "shm"},
    {"transport": "tcp"},
    {"transport": "grpc", "helper": False, "workers": 3},
    {"transport": "grpc", "helper": True, "workers": 1},
]


class Trainer:
    def __init__(self, client, rank):
        self.batches = 0
        self.restart = threading.Event()
        self.done = False
        self._open = lambda: client.loader("train", rank=rank, world_size=len(OPTIONS), timeout=120, **OPTIONS[rank])
        with self._open() as loader:
            self._want = [batch for _ in range(EPOCHS) for batch in contents(loader)]
            self._state = loader.state_dict() | {"epoch": 0}

    def run(self):
        while not self.done:
            with self._open() as loader:
                loader.load_state_dict(self._state)
                self.restart.clear()
                self._read(loader)
                self._state = json.loads(json.dumps(loader.state_dict()))

    def _read(self, loader):
        while True:
            if loader.state_dict()["epoch"] == EPOCHS:
                loader.set_epoch(0)
            for batch in loader:
                assert contents([batch]) == [self._want[self.batches % len(self._want)]]
                self.batches += 1
                if self.done or self.restart.is_set():
                    return
                time.sleep(0.02)  # leaves the cores to workers that are starting


class Faults:
    """Each public method is one, and leaves the fleet whole again."""

    def __init__(self, service, workers, trainers, chance):
        self._service, self._workers, self._trainers, self._chance = service, workers, trainers, chance

    def kill(self):
        self._replace(1, signal.SIGKILL)

    def kill_all(self):
        self._replace(WORKERS, signal.SIGKILL)

    def terminate(self):
        self._replace(self._chance.randint(1, WORKERS), signal.SIGTERM)

    def freeze(self):
        process = self._chance.choice(self._workers).process
        process.send_signal(signal.SIGSTOP)
        time.sleep(self._chance.uniform(0, 9))
        process.send_signal(signal.SIGCONT)

    def cut(self):
        for worker in self._some(self._chance.randint(1, WORKERS)):
            worker.proxy.cut()

    def silence(self):
        for worker in self._some(self._chance.randint(1, WORKERS)):
            worker.proxy.silence()

    def restart_control(self):
        self._service.control.kill()
        self.cut()
        self.restart_trainer()  # which opens its loader during the outage
        time.sleep(self._chance.uniform(0, 5))
        self._service.start_control(self._service.port)

    def restart_trainer(self):
        self._chance.choice(self._trainers).restart.set()

    def lose_mount(self):
        with tempfile.TemporaryDirectory() as empty:
            self._join_faulty(empty)

    def run_out_of_memory(self):
        self._join_faulty(self._service.data_root, "--memory", "1MiB")

    def register_wrong_file(self):
        with tempfile.NamedTemporaryFile(suffix=".tar", dir=self._service.data_root) as file:
            file.truncate(2 << 30)
            pipeline = feedline.Pipeline(4)
            pipeline.set_outputs(*feedline.fn.readers.file(file_root=".", file_list=file.name))
            with pytest.raises(feedline.DataError, match=Path(file.name).name):
                self._service.client.register("wrong", pipeline)

    def _join_faulty(self, data_root, *arguments):
        """One more worker, until it has refused a batch."""
        service, sound_root = self._service, self._service.data_root
        service.data_root = data_root
        worker = service.add_worker("cpu", *arguments)
        service.data_root = sound_root
        worker.wait_for("a batch failed")
        worker.kill()

    def _some(self, count):
        return self._chance.sample(self._workers, count)

    def _replace(self, count, signal_number):
        victims = self._some(count)
        for worker in victims:
            worker.process.send_signal(signal_number)
        for worker in victims:
            self._workers[self._workers.index(worker)] = self._service.add_worker_behind_proxy()
        for worker in victims:
            assert worker.process.wait(60) == (0 if signal_number == signal.SIGTERM else -signal_number)
            worker.proxy.close()


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


def soak(data_root, faults, seed):
    """Every kind of fault comes once before any comes again. Returns the batches that were checked."""
    chance = random.Random(seed)
    with Service(data_root) as service, concurrent.futures.ThreadPoolExecutor(len(OPTIONS)) as threads:
        workers = [service.add_worker_behind_proxy() for _ in range(WORKERS)]
        service.client.register("train", recipe(size=96, batch_size=3))
        trainers = [Trainer(service.client, rank) for rank in range(len(OPTIONS))]
        runs = [threads.submit(trainer.run) for trainer in trainers]

        def go_on(steps):
            for trainer, run in zip(trainers, runs, strict=True):
                goal = trainer.batches + steps
                eventually(lambda: run.done() or (trainer.batches > goal and not trainer.restart.is_set()), 180)  # noqa: B023
                assert not run.done(), run.result()

        try:
            harm, kinds = Faults(service, workers, trainers, chance), []
            for number in range(faults):
                go_on(chance.randint(1, 30))
                kinds = kinds or chance.sample(KINDS, len(KINDS))
                print(f"fault {number}: {kinds[-1]}", flush=True)
                getattr(harm, kinds.pop())()
            go_on(30)
        finally:
            for trainer in trainers:
                trainer.done = True
        for run in runs:
            run.result()
        assert all(worker.process.poll() is None and "Traceback" not in worker.log for worker in workers)
    return sum(trainer.batches for trainer in trainers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_dataset(Path(folder) / "train", 53)
        print(f"{soak(Path(folder), options.faults, options.seed):,} batches were right, and none was lost")
