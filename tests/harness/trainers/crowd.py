"""`crowd.py URL COUNT` forks trainers that are all open at once. Of every four, one is killed and one paused.

It prints a line of JSON, the digests of those who have finished, when the undisturbed have. After a line of input it
lets the paused go on, and prints theirs. Trainer n has the seed n % 3.
"""

import hashlib
import json
import multiprocessing
import os
import signal
import sys

import feedline


def digest(batches):
    total = hashlib.sha256()
    for batch in batches:
        total.update(batch[0].tobytes() + batch[1].tobytes() + batch.indices.tobytes())
    return total.hexdigest()


def train(number, url, all_open, results):
    def disturbed(batches):
        for step, batch in enumerate(batches):
            if step == 1:
                all_open.wait(120)
            if step == 2 + number % 5 and number % 4 < 2:
                os.kill(os.getpid(), [signal.SIGKILL, signal.SIGSTOP][number % 4])
            yield batch

    transport = ["grpc", "tcp", "shm", "shm", "shm"][number % 5]
    try:
        with feedline.connect(url).loader("train", seed=number % 3, transport=transport, timeout=120) as loader:
            results.put((number, digest(disturbed(loader))))
    except Exception as error:
        all_open.abort()
        results.put((number, repr(error)))


def main(url, count):
    context = multiprocessing.get_context("fork")
    all_open, results = context.Barrier(count), context.SimpleQueue()
    trainers = [context.Process(target=train, args=[n, url, all_open, results]) for n in range(count)]

    def report():
        print(json.dumps([results.get() for _ in iter(results.empty, True)]), flush=True)

    try:
        for trainer in trainers:
            trainer.start()
        for trainer in trainers:
            os.waitid(os.P_PID, trainer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        report()
        input()
        for trainer in trainers[1::4]:
            os.kill(trainer.pid, signal.SIGCONT)
        for trainer in trainers:
            trainer.join()
        report()
    finally:
        for trainer in multiprocessing.active_children():
            trainer.kill()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
