"""Reads a service's metrics, and keeps trainers running meanwhile."""

import contextlib
import sys
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

# Its kernels take a fifth of a second, and for as long as the file that it is told of exists.
_SLOW_WORKER = """
import os, time
from feedline_server import cli
from feedline_server.engine.cpu import Runs
wait = Runs.wait
def slowly(runs):
    time.sleep(0.2)
    while os.path.exists(os.environ["HANG"]):
        time.sleep(0.05)
    wait(runs)
Runs.wait = slowly
cli.main()
"""


def add_slow_worker(service, hang):
    program = [sys.executable, "-c", _SLOW_WORKER]
    return service.add_worker("cpu", "--metrics-port", 0, program=program, env={"HANG": str(hang)})


def monitor_of(worker, scheme="http"):
    return f"{scheme}://" + worker.wait_for(r"metrics and probes at ([\w.:]+)")[1]


def scrape(url):
    answer = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).raise_for_status()
    return [sample for family in text_string_to_metric_families(answer.text) for sample in family.samples]


def value(samples, name, **labels):
    (found,) = [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
    return found


@contextlib.contextmanager
def training(client, name, step_seconds=0, **options):
    stopped = threading.Event()

    def train():
        while not stopped.is_set():
            for _ in loader:
                if stopped.is_set():
                    return
                time.sleep(step_seconds)

    with client.loader(name, **options) as loader:
        thread = threading.Thread(target=train)
        thread.start()
        try:
            yield loader
        finally:
            stopped.set()
            thread.join()
