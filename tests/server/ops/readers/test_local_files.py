"""The native read loop, the Python that stands behind it, and the cache in front of both."""

import collections
import concurrent.futures
import contextlib
import errno
import mmap
import os
import resource
import threading
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import feedline
from feedline import Pipeline, fn
from feedline._core.order import Rows
from feedline_server.data.order import rng
from feedline_server.data.storage import retries, system_calls
from feedline_server.data.storage.roots import Roots
from feedline_server.engine import read_threads
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.read_threads import ReadHistory, ReadThreads
from feedline_server.graph.context import MismatchError, MountAwayError
from feedline_server.ops.readers.fetch import local_files, sources
from feedline_server.ops.readers.fetch.cache import FileCache
from tests.server.ops.readers.files import Files, failing, listing_of, write

PAGE = mmap.PAGESIZE


def numbered(folder, count, salt=0):
    """Files of one to two pages, all different."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(salt)
    contents = {f"{number}.bin": random.bytes(random.integers(PAGE, 2 * PAGE)) for number in range(count)}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return list(contents), list(contents.values())


def remove_files(folder):
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize("confined", [True, False])
def test_every_allowed_kind_of_name_is_read_without_python(tmp_path, monkeypatch, loop, confined):
    root, second = write(tmp_path, "one/a/x", "one/..y", "two/z") / "one", tmp_path / "two"
    (root / "empty").touch()
    for link, target in (("near", "a/x"), ("far", second / "z"), ("folder", second)):
        (root / link).symlink_to(target)
    x, y, z = b"one/a/x", b"one/..y", b"two/z"
    want = {"a/x": x, "..y": y, "empty": b"", str(second / "z"): z, "a/../a/x": x, "near": x, "far": z, "folder/z": z}
    files = Files([root, second] * confined, list(want) * 9, file_root=root)
    if loop == "native":
        monkeypatch.setattr(local_files.LocalFiles, "_read_row", None)
    held = [os.open(root, os.O_RDONLY) for _ in range(120)]  # so that a descriptor has three digits
    try:
        before = len(os.listdir("/proc/self/fd"))
        assert files.read() == list(want.values()) * 9
        assert len(os.listdir("/proc/self/fd")) <= before
    finally:
        for descriptor in held:
            os.close(descriptor)


@pytest.mark.parametrize("name", ["a/x", "b/../a/x"])
@pytest.mark.parametrize("swapped", ["a/x", "a"])
def test_a_link_swapped_in_cannot_lead_outside(tmp_path, loop, name, swapped):
    root = write(tmp_path, "root/a/x", "root/b/x") / "root"
    (tmp_path / "root-2/a").mkdir(parents=True)
    (tmp_path / "root-2/a/x").write_bytes(b"a secret")
    files = Files([root], ["b/x", name])
    (root / swapped).rename(root / "old")
    (root / swapped).symlink_to(tmp_path / "root-2" / swapped)
    with pytest.raises(feedline.DataError, match=r"sample 1 \(.*a/x\): .*outside the worker's data roots"):
        files.read()


def test_a_way_up_cannot_lead_outside(tmp_path, loop):
    root = write(tmp_path, "root/deep/er/x", "root/x") / "root"
    (tmp_path / "x").write_bytes(b"secret")
    (root / "a").symlink_to("deep/er")
    files = Files([root], ["a/../../x"])
    assert files.read() == [b"root/x"]
    (root / "a").unlink()
    (root / "a").mkdir()
    with pytest.raises(feedline.DataError, match="outside the worker's data roots"):
        files.read()


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (os.mkfifo, "is not a regular file"),
        (os.mkdir, "Is a directory"),
        (lambda path: path.write_bytes(b"x"), "had 0 bytes when it was listed and has 1 now"),
        (lambda path: None, "No such file"),
    ],
)
def test_what_replaced_a_file_is_named(tmp_path, loop, replace, message):
    (write(tmp_path, "a") / "empty").touch()
    files = Files([tmp_path], ["a"] * 40 + ["empty"] + ["a"] * 40)
    (tmp_path / "empty").unlink()
    replace(tmp_path / "empty")
    with pytest.raises(feedline.DataError, match=rf"sample 40 \(empty\): .*{message}"):
        files.read()


@pytest.mark.parametrize("call", ["open", "fstat"])
def test_a_passing_error_is_retried(tmp_path, monkeypatch, call):
    monkeypatch.setattr(local_files, "_FSTAT", 0)
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0)
    files = Files([write(tmp_path, "a", "b")], ["a", "b"])
    left = failing(monkeypatch, call, [errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOTCONN, errno.ETIMEDOUT])
    assert files.read() == [b"a", b"b"] and not list(left)


@pytest.mark.parametrize(
    ("number", "raised", "kind"),
    [(errno.ENOTCONN, feedline.UnavailableError, MountAwayError), (errno.EACCES, feedline.DataError, MismatchError)],
)
def test_a_lost_mount_is_not_a_bad_sample(tmp_path, monkeypatch, number, raised, kind):
    monkeypatch.setattr(local_files, "_FSTAT", 0)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.01)
    files = Files([write(tmp_path, "a")], ["a"])
    failing(monkeypatch, "open", [number] * 1000)
    with pytest.raises(raised, match=os.strerror(number)) as caught:
        files.read()
    assert type(caught.value.__context__) is kind


@pytest.mark.parametrize(("call", "options"), [("scandir", {}), ("lstat", {}), ("lstat", {"files": ["a.jpg"]})])
def test_a_listing_outlasts_a_passing_error(tmp_path, monkeypatch, call, options):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(system_calls, "_FSTATAT", 0)  # as after any error there, Python asks
    left = failing(monkeypatch, call, [errno.ESTALE] * 100)
    assert listing_of(write(tmp_path, "a.jpg"), file_root=".", **options).sizes.tolist() == [5] and not list(left)


def test_listing_a_flat_folder_takes_little_memory(tmp_path):
    count = 3000
    for number in range(count):
        (tmp_path / f"{number:08}.jpg").touch()
    listing_of(write(tmp_path, "first/a.bin"), file_root="first", file_filters="*")
    tracemalloc.start()
    try:
        assert len(listing_of(tmp_path, file_root=".")) == count
        assert tracemalloc.get_traced_memory()[1] < 150 * count
    finally:
        tracemalloc.stop()


def test_files_count_against_a_batchs_budget(tmp_path):
    files = Files([tmp_path], numbered(tmp_path, 4)[0])
    files.engine.host_memory = 6 * PAGE
    with pytest.raises(feedline.LimitError, match=r"readers.file.*the budget is"):
        files.read()


def test_a_wait_for_the_gil_is_not_blamed_on_storage(tmp_path, monkeypatch):
    files, read_rows = Files([tmp_path], numbered(tmp_path, 4)[0]), local_files._read_rows
    monkeypatch.setattr(local_files, "_read_rows", lambda *args: (read_rows(*args), time.sleep(0.01))[0])
    assert min(files.prepare().storage_seconds for _ in range(3)) == 0


@pytest.fixture
def runs_of(monkeypatch):
    """How many runs a batch of 100 rows is cut into. Each thread has a clock, which only reading moves."""
    clock, history = threading.local(), ReadHistory()
    monkeypatch.setattr(read_threads, "time", SimpleNamespace(perf_counter=lambda: getattr(clock, "now", 0)))

    def runs_of(threads, milliseconds, waits=False):
        def read(part):
            parts.append(part)
            seconds = milliseconds / 1000 * (part.stop - part.start) / 100
            clock.now = getattr(clock, "now", 0) + seconds
            return seconds * waits

        parts = []
        threads.run(read, 100, history)
        assert sorted(row for part in parts for row in range(100)[part]) == list(range(100))
        return len(parts)

    return runs_of


def test_reads_get_more_threads_while_storage_makes_them_wait(runs_of):
    threads = ReadThreads(cores=4)
    assert [runs_of(threads, 50, waits) for waits in (0, 0, 1, 1, 0, 0)] == [8, 2, 2, 8, 8, 2]


@pytest.mark.parametrize(
    ("milliseconds", "host_stages", "runs"), [(1, 1, 1), (7, 1, 4), (7, 2, 2), (9, 3, 1), (50, 4, 4), (500, 4, 8)]
)
def test_reads_from_the_page_cache_get_only_the_threads_that_pay(runs_of, milliseconds, host_stages, runs):
    threads = ReadThreads(cores=16)
    with contextlib.ExitStack() as stack:
        for _ in range(host_stages):
            stack.enter_context(threads.host_stage())
        assert [runs_of(threads, milliseconds) for _ in range(3)] == [8, runs, runs]


def test_a_slow_reader_keeps_its_threads_beside_a_fast_one(tmp_path, monkeypatch):
    runs = collections.Counter()

    def read(self, indices, copies, contents, rows):
        runs[name := Path(self._folder).name] += 1
        return 1000.0 * (name == "slow")

    monkeypatch.setattr(sources.CheckedSource, "read", read)
    pipeline = Pipeline(64)
    for name in ("slow", "fast"):
        numbered(tmp_path / name, 64)
    names = [f"{number}.bin" for number in range(64)]
    pipeline.set_outputs(*(fn.readers.file(file_root=str(tmp_path / one), files=names)[0] for one in ("slow", "fast")))
    list_dataset(graph := CheckedGraph(pipeline.to_dict()), Roots())
    engine, program = Engine(None, 2), Program(graph, on_gpu=False)
    for _ in range(3):
        engine.prepare(program, task_for([Rows(0, 0, 0, 64)]))
    assert runs == {"slow": 8 + 8 + 8, "fast": 8 + 1 + 1}


def test_a_batch_is_shuffled_once(tmp_path, monkeypatch):
    calls, permute = [], rng.permute
    monkeypatch.setattr(rng, "permute", lambda *args: calls.append(1) or permute(*args))
    files = Files([tmp_path], numbered(tmp_path, 9)[0], random_shuffle=True)
    batch = files.prepare()
    assert files.program.indices(batch.task).tolist() == batch.places[1].value.data.tolist()
    assert len(calls) == 1


def test_batches_are_read_into_pages_that_were_used_before(tmp_path):
    (tmp_path / "large").write_bytes(bytes(40 << 20))
    files = Files([tmp_path], ["large"])
    workspace, faults = files.engine.workspace(), []
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        files.engine.prepare(files.program, task_for([Rows(0, 0, 0, 1)]), workspace)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert faults[-1] < 10 <= faults[0]


def test_a_cache_smaller_than_a_shuffled_data_set_keeps_hitting(tmp_path, loop):
    names, contents = numbered(tmp_path, 90)
    cache = FileCache(45 * PAGE + 7)
    files = Files([tmp_path], names, cache, random_shuffle=True)
    first = files.read(0, 20)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for epoch in pool.map(lambda e: [files.read(start, 30, e) for start in (0, 30, 60)], [1, 1, 2, 2, 3, 4]):
            assert sorted(content for batch in epoch for content in batch) == sorted(contents)
    remove_files(tmp_path)
    kept = files.readable()
    assert set(first) <= set(kept) <= set(contents)
    assert 42 * PAGE < sum(map(len, kept)) + 8 * 90 <= files.cache_partition.charged <= 45 * PAGE


def test_a_repeated_row_is_kept_once_and_a_failed_batch_not_at_all(tmp_path):
    names, contents = numbered(tmp_path, 3)
    files = Files([tmp_path], names, FileCache(100 * PAGE))
    (tmp_path / names[2]).write_bytes(contents[2][:-1])
    with pytest.raises(feedline.DataError, match="when it was listed"):
        files.read()
    assert files.read(0, 1, padding=20) == contents[:1] * 21
    remove_files(tmp_path)
    assert files.readable() == contents[:1] and files.cache_partition.charged <= 3 * PAGE


def test_only_an_idle_version_gives_up_space_and_no_more_than_is_needed(tmp_path):
    cache = FileCache(40 * PAGE)
    names, old_contents = numbered(tmp_path, 40)
    old = Files([tmp_path], names, cache)
    old.read()
    new_contents = numbered(tmp_path, 40, salt=1)[1]
    new = Files([tmp_path], names, cache)
    with old.cache_partition.in_use():
        assert new.read() == new_contents and new.cache_partition.charged == 0
    assert new.read(0, 10) == new_contents[:10]
    remove_files(tmp_path)
    assert new.readable() == new_contents[:10]
    left = old.readable()
    assert set(left) < set(old_contents) and len(left) >= 10
    assert 38 * PAGE <= old.cache_partition.charged + new.cache_partition.charged <= 40 * PAGE


def test_the_space_of_a_dropped_version_comes_back(tmp_path):
    cache, (names, contents) = FileCache(20 * PAGE), numbered(tmp_path, 10)
    for _ in range(3):
        files = Files([tmp_path], names, cache)
        files.read()
    assert list(cache.partitions) == [files.cache_partition]
    remove_files(tmp_path)
    assert files.read() == contents
