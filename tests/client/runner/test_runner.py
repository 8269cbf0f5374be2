"""Registered pipelines, run by real workers on samples that the client sends."""

import concurrent.futures
import contextlib
import json
import os
import pickle
import queue
import sys
from dataclasses import replace

import grpc
import numpy as np
import psutil
import pytest

import feedline
from feedline import fn, pipeline_def, types
from feedline._core.order import Rows
from feedline._service.endpoint import Endpoint
from feedline._service.worker_list import Directory
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import task_for
from feedline_server.engine.core import Engine
from feedline_server.graph.ragged import Ragged
from feedline_server.user_code.packages import Packages
from feedline_server.worker.programs.with_inputs import MOST_PROGRAMS, ProgramsWithInputs
from feedline_server.worker.rpc.service import MAX_RUNS
from tests import extensions
from tests.emulation import emulated_gpu
from tests.harness.locked import READ_TOKEN, TOKEN, WRONG_TOKEN, Locked
from tests.harness.service import Service, eventually, feedline_says, to_numpy
from tests.harness.usage import MIB, usage_when
from tests.harness.wire import outcome
from tests.support import MEAN, STD, assert_same, noise

slow = pytest.mark.slow


def preprocess(jpegs):
    images = fn.resize(fn.decoders.image_random_crop(jpegs, device="mixed"), size=[32, 32])
    return fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mirror=fn.random.coin_flip(), mean=MEAN, std=STD)


@pipeline_def(batch_size=8, seed=7)
def training():
    return preprocess(fn.readers.file(file_root="train", random_shuffle=True)[0])


@pipeline_def(batch_size=8, seed=7, output_names=["images"])
def serving():
    return preprocess(fn.external_source(name="jpegs"))


@pipeline_def(batch_size=4)
def echo(name="x", **declared):
    return fn.external_source(name=name, **declared)


@pipeline_def(batch_size=4, output_names=["image", "label"])
def pair():
    return fn.external_source(name="image", dtype=types.UINT8, layout="HWC"), fn.external_source(name="label")


@pytest.fixture(scope="module")
def files(data_root):
    return [path.read_bytes() for path in sorted((data_root / "train").glob("*/*"))]


@pytest.fixture(scope="module")
def client(service):
    for name, pipeline in {"serving": serving(), "echo": echo(), "pair": pair()}.items():
        service.client.register(name, pipeline)
    return service.client


def start(service, workers=1, *arguments, **options):
    started = [service.add_worker("cpu", *arguments, **options) for _ in range(workers)]
    service.client.register("echo", echo())
    return started


def echoes(run, samples=((1, 2), (3, 4))):
    return np.array_equal(run(x=np.array(samples))[0], samples)


def worker_in_use(run, workers):
    address = run._connections._choose(())["address"]
    return next(worker for worker in workers if worker.address == address)


def test_serving_gives_the_bytes_that_training_got(client, files):
    client.register("training", training())
    with client.loader("training", seed=3) as loader, client.runner("serving") as run:
        loader.set_epoch(2)
        for trained in loader:
            jpegs = [files[index] for index in trained.indices]
            served = run(jpegs=jpegs, seed=3, epoch=2, position=8 * trained.step)
            assert_same([served["images"]], [trained[0]])
        assert (served.epoch, served.indices.tolist(), served.mask.all()) == (2, list(range(48, 53)), True)
        for other in ({"seed": 4}, {"epoch": 1}, {"position": 0}):
            assert not np.array_equal(run(jpegs=jpegs, **{"seed": 3, "epoch": 2, "position": 48} | other)[0], served[0])


def test_any_batch_size_gives_what_a_run_in_this_process_does(client, files):
    local = serving()
    want = np.concatenate([local.run(jpegs=files[start : start + 5])[0].as_array() for start in (0, 5, 10, 15)])
    assert_same(client.run("serving", jpegs=files[:20]), [want])
    assert_same(client.run("serving", {"jpegs": [np.frombuffer(files[9], np.uint8)]}, position=9), [want[9:10]])
    assert_same(client.run("serving", jpegs=files[0]), [want[:1]])


@pytest.mark.parametrize(
    "samples",
    [
        noise([(3, 5), (0, 2), (700, 900), (1, 1)], np.float32),  # the third crosses several chunks
        np.asfortranarray(noise([(3, 4, 5)], np.int16)[0]),
        np.arange(12, dtype=">u4").reshape(6, 2)[::2],
        [np.bool_(True), np.bool_(False)],
        np.zeros((2, 0)),
        np.arange(3 * 70_000, dtype=np.uint8).reshape(-1, 1, 3),  # their extents alone fill more than a chunk
    ],
    ids=["ragged", "column-major", "big-endian", "scalars", "empty", "many"],
)
def test_samples_come_back_as_they_were_sent(client, samples):
    is_list = isinstance(samples, list)
    with client.runner("echo", ragged=is_list) as run:
        (got,) = run(x=samples)
    assert_same(*((got, samples) if is_list else ([got], [samples.astype(samples.dtype.newbyteorder("="))])))


def test_the_description_lists_the_inputs(client):
    assert client.describe("pair")["inputs"] == [
        {"name": "image", "dtype": "uint8", "ndim": 3, "layout": "HWC"},
        {"name": "label", "dtype": None, "ndim": None, "layout": None},
    ]
    assert client.describe("train")["inputs"] == []
    nodes = [{"op": "external_source", "outputs": ["seed"]}, {"op": "external_source", "outputs": ["b"]}]
    client.register("plain", {"batch_size": 1, "nodes": nodes, "outputs": ["seed", "b"]})
    with client.runner("plain") as run:
        assert run.inputs == ("seed", "b") and run({"seed": [5]}, b=[6], seed=1)["seed"].tolist() == [5]
        with pytest.raises(feedline.ArgumentError, match=r"Write run\(\{'seed': samples"):
            run(seed=[5], b=[6])
    nodes[1]["name"] = "seed"
    with pytest.raises(feedline.ArgumentError, match="is the input 'seed' too"):
        client.register("plain", {"batch_size": 1, "nodes": nodes, "outputs": ["seed", "b"]})


def test_each_kind_of_pipeline_points_to_its_own_call(service, client):
    with pytest.raises(feedline.ArgumentError, match=r"takes the inputs \['jpegs'\].*client.runner\('serving'\)"):
        client.loader("serving")
    with pytest.raises(feedline.ArgumentError, match=r"client.loader\('train'\)"):
        client.runner("train")
    with pytest.raises(feedline.ArgumentError, match="keeps state, so it cannot be served"):
        client.register("calls-back", echo(source=lambda: [1]))
    with Endpoint(service.address).channel() as channel:
        opening = wire.FeedRequest(open=wire.Open(pipeline="echo", version=client.describe("echo")["version"]))
        assert "client.runner" in outcome(channel, "Feed", [opening.SerializeToString()])[2]
        assert "takes no inputs" in outcome(channel, "Run", [header(client, pipeline="train")])[2]


IMAGE = np.zeros((2, 2, 3), np.uint8)


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ({"image": [IMAGE]}, feedline.ArgumentError, "the input 'label' is missing"),
        ({"image": [IMAGE], "lable": [1]}, feedline.ArgumentError, "unknown input 'lable'. Did you mean 'label'"),
        ({"image": [IMAGE], "label": [1], "position": -1}, feedline.ArgumentError, "'position' must be"),
        ({"image": [IMAGE], "label": [1, 2]}, feedline.DataError, "'label' has 2 samples and 'image' has 1"),
        ({"image": [], "label": []}, feedline.DataError, "input 'image': got a batch with no samples"),
        ({"image": [IMAGE, IMAGE / 2], "label": [1, 2]}, feedline.DataError, "'image': sample 1 is float64.*uint8"),
        ({"image": [IMAGE, IMAGE[0]], "label": [1, 2]}, feedline.DataError, r"'image': sample 1 .* 3 axes \(HWC\)"),
        ({"image": [IMAGE] * 2, "label": [1, "cat"]}, feedline.DataError, "'label': .* sample 1 is 'cat'"),
        ({"image": [IMAGE, IMAGE[:1]], "label": [1, 2]}, feedline.DataError, r"differ in shape.*ragged=\[0\]"),
    ],
)
def test_inputs_that_do_not_suit(client, inputs, kind, message):
    with client.runner("pair") as run:
        with pytest.raises(kind, match=message):
            run(**inputs)
        assert run(image=[IMAGE], label=[7])["label"].tolist() == [7]


def test_a_bad_file_is_named_by_its_input_and_row(client, files):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.external_source(name="ids"), preprocess(fn.external_source(name="jpegs")))
    client.register("with-ids", pipeline)
    with client.runner("with-ids") as run:
        for bad in (b"<html>", b"", files[2][: len(files[2]) // 2]):
            with pytest.raises(feedline.DataError, match=r"image_random_crop \(.*\), sample 2 of input 'jpegs': "):
                run(jpegs=[*files[:2], bad], ids=[0, 1, 2])
        with pytest.raises(feedline.ArgumentError, match=r"image_random_crop.*'jpegs' as float64 with 2 axes"):
            run(jpegs=[np.zeros((2, 2))], ids=[0])


def test_a_layout_may_come_from_the_caller(client):
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.shapes(fn.expand_dims(fn.external_source(name="x"), axes=[0], new_axis_names="F")))
    client.register("needs-layout", pipeline)
    with client.runner("needs-layout", layouts={"x": "HWC"}) as run:
        assert run(x=[IMAGE])[0].tolist() == [[1, 2, 2, 3]]
    with pytest.raises(feedline.ArgumentError, match="no layout"):
        client.run("needs-layout", x=[IMAGE])
    with client.runner("pair", layouts={"image": "CHW"}) as run, pytest.raises(feedline.DataError, match="declares"):
        run(image=[IMAGE], label=[1])
    with pytest.raises(feedline.ArgumentError, match="unknown input in 'layouts' 'y'"):
        client.runner("echo", layouts={"y": "HWC"})


def test_a_reader_gives_the_samples_at_the_calls_positions(client, data_root):
    @pipeline_def(batch_size=8, seed=1)
    def both(root):
        reader = {"file_root": root, "random_shuffle": True, "shard_id": 1, "num_shards": 2}
        return *fn.readers.file(**reader), fn.external_source(name="x")

    client.register("both", both("train"))
    local = both(str(data_root / "train"))
    with client.runner("both", ragged=True) as run:
        for position in (0, 3):
            for got, want in zip(run(x=[1, 2, 3], position=position), local.run(x=[1, 2, 3]), strict=True):
                assert_same(got, list(want))
        with pytest.raises(feedline.ArgumentError, match="has only 27 samples in an epoch"):
            run(x=[1, 2, 3], position=25)


def test_threads_share_a_runner_and_one_connection(service, client):
    def connections():
        port = int(service.address.rpartition(":")[2])
        return {each.laddr for each in psutil.Process().net_connections("tcp") if each.raddr[1:] == (port,)}

    def call(number):
        samples = noise([(number,) * (1 + number % 3)] * (1 + number % 4), ["u1", "f4", "i8"][number % 7 % 3], number)
        assert_same(run(x=samples)[0], samples)
        return frozenset(connections() - before) if number % 16 == 0 else None

    before = connections()
    with client.runner("echo") as run, concurrent.futures.ThreadPoolExecutor(8) as threads:
        (used,) = set(threads.map(call, range(64))) - {None}
    assert len(used) == 1
    eventually(lambda: not connections() - before)
    with pytest.raises(feedline.StateError, match="closed"):
        call(1)


def test_a_runner_stays_on_its_version_and_in_its_process(client, monkeypatch):
    client.register("moving", echo())
    with client.runner("moving") as run:
        client.register("moving", echo("y"))
        assert echoes(run) and client.run("moving", y=[1])[0].tolist() == [1]
        with pytest.raises(feedline.StateError, match="pickled"):
            pickle.dumps(run)
        with monkeypatch.context() as patch, pytest.raises(feedline.StateError, match="before a fork"):
            patch.setattr(os, "getpid", lambda: -1)
            echoes(run)


def test_programs_are_kept_for_the_latest_kinds_of_input():
    programs = ProgramsWithInputs(CheckedGraph(echo().to_dict()), Roots(), Packages(), pool=None)
    engine = Engine(None, 1)

    def program(number):
        fed = {"data_0": Ragged.from_samples([np.zeros(99)], chr(65 + number))}
        return programs.program_for(replace(task_for([Rows(0, 0, 0, 1)]), fed=fed), engine)

    first = [program(number) for number in range(MOST_PROGRAMS)]
    assert program(0) is first[0] and first[0].graph is not first[1].graph
    program(MOST_PROGRAMS)
    assert program(0) is first[0] and program(1) is not first[1]


def header(client, pipeline="echo", times=1, call=None, **changes):
    """By default, of two int32 vectors with four elements in all."""
    inputs = [wire.Input(**{"name": "x", "dtype": "int32", "ndim": 1, "rows": 2, "size": 16} | changes)] * times
    version = client.describe(pipeline)["version"]
    return wire.RunRequest(
        call=wire.Call(pipeline=pipeline, version=version, inputs=inputs, **call or {})
    ).SerializeToString()


def data(extents, nbytes):
    return wire.RunRequest(data=np.array(extents, "<i8").tobytes() + b"\7" * nbytes).SerializeToString()


@pytest.mark.parametrize(
    ("changes", "messages", "kind", "words"),
    [
        (
            {},
            [data([1, 2], 12)],
            "ArgumentError",
            "input 'x': its shapes add up to 12 bytes, and its header declares 16",
        ),
        ({}, [data([1, 3], 15)], "ArgumentError", "input 'x': the data ends before the 16 bytes"),
        ({}, [data([1], 0)], "ArgumentError", "input 'x': the data ends before the extents"),
        ({}, [data([1, 3], 17)], "ArgumentError", "input 'x': more follows its 16 bytes"),
        ({}, [data([1, 3], 16), data([], 1)], "ArgumentError", "more follows"),
        ({}, [data([1, 3], 8), b"\xff\xff\xff"], "ArgumentError", "the data ends before"),
        ({}, [data([5, -1], 16)], "ArgumentError", "input 'x': sample 1 has the shape [-1]"),
        ({"ndim": 2}, [data([2**32, 2**32, 2, 2], 16)], "ArgumentError", "add up to 73,786,976,294,838,206,464 bytes"),
        ({"ndim": 2}, [data([2**62, 0, 2, 2], 16)], "LimitError", "input 'x': one batch would take"),
        ({"size": 2**64 - 1}, [], "LimitError", "this call needs at least"),
        ({"rows": 2**32 - 1}, [], "LimitError", "the limit is 1,048,576"),
        ({"rows": 0}, [], "DataError", "no samples"),
        ({"ndim": 2**32 - 1}, [], "DataError", "the limit is 16"),
        ({"dtype": "object"}, [], "DataError", "input 'x': its dtype is 'object'"),
        ({"layout": "HW"}, [], "DataError", "expected int32 with 2 axes (HW)"),
        ({"name": "y"}, [], "ArgumentError", "unknown input 'y'"),
        ({"times": 0}, [], "ArgumentError", "the input 'x' is missing"),
        ({"times": 2}, [], "ArgumentError", "input 'x': it is given twice"),
        ({"call": {"position": 2**64 - 1}}, [], "ArgumentError", "epoch and position may be at most"),
        ({"call": {"suspicion": 7}}, [], "ArgumentError", "does not know suspicion 7"),
        (None, [data([1, 3], 16)], "ArgumentError", "expected 'call'"),
        (None, [], "ArgumentError", "expected 'call'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_lies_is_refused(service, client, changes, messages, kind, words):
    with Endpoint(service.address).channel() as channel:
        _, name, details = outcome(
            channel, "Run", [header(client, **changes), *messages] if changes is not None else messages
        )
    assert name == kind and words in details


def test_the_generated_stub_can_call_and_gets_only_its_own_bytes(service, client):
    client.run("echo", x=np.full((2, 1000), 255, np.uint8))  # stays in the worker's memory
    inputs = [
        wire.Input(name="label", dtype="bool", rows=1, size=1),
        wire.Input(name="image", dtype="uint8", ndim=3, rows=1, size=3),
    ]
    call = wire.Call(pipeline="pair", version=client.describe("pair")["version"], inputs=inputs, seed=2**64 - 1)
    stream = b"\5" + np.array([1, 1, 3], "<i8").tobytes() + b"abc"
    requests = [wire.RunRequest(call=call), *(wire.RunRequest(data=part) for part in (stream[:4], b"", stream[4:]))]
    with Endpoint(service.address).channel() as channel:
        accepted, answer, chunk = WorkerServiceStub(channel).Run(iter(requests))
    assert accepted.HasField("accepted") and chunk.data == b"abc\1"
    assert [output.offset for output in answer.batch.outputs] == [0, 3] and answer.batch.size == 4


class HeldCall:
    """A call that has been accepted, and sends its samples when it is told to."""

    def __init__(self, channel, message):
        self._outbox = queue.SimpleQueue()
        self._outbox.put(message)
        self.call = channel.stream_stream("/feedline.v1.WorkerService/Run")(iter(self._outbox.get, None))
        self.call.add_callback(lambda: self._outbox.put(None))
        assert wire.RunResponse.FromString(next(self.call)).HasField("accepted")

    def finish(self):
        self._outbox.put(data([1, 3], 16))
        self._outbox.put(None)
        return wire.RunResponse.FromString(list(self.call)[-1]).data


@pytest.fixture(scope="module")
def tight(data_root):
    with Service(data_root, fresh=True) as running:
        start(running, 1, "--memory", 192 * MIB, "--idle-seconds", 0.1, "--allow-package", extensions.NAME)
        yield running


@slow
def test_memory_is_set_aside_before_the_data_and_all_comes_back(tight, files):
    worker, client, large = tight.worker, tight.client, np.ones((1, 16 * MIB), np.uint8)
    client.register("serving", serving())
    with Endpoint(tight.address).channel() as channel, client.runner("echo", timeout=1000) as run:
        with pytest.raises(feedline.LimitError, match=r"this call needs at least .* raise --memory"):
            run(x=np.zeros((1, 192 * MIB), np.uint8))
        with pytest.raises(feedline.LimitError, match="Use a smaller batch"):  # its outputs are too much
            run(x=np.zeros((1, 90 * MIB), np.uint8))
        held = HeldCall(channel, header(client, size=120 * MIB))
        usage_when(tight, lambda usage: usage["memory_used"] > 120 * MIB)
        with client.runner("echo", timeout=5) as hasty, pytest.raises(feedline.LimitError, match="had room for"):
            hasty(x=large)
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(echoes, run, large)
            assert not concurrent.futures.wait([waiting], 2.5).done
            held.call.cancel()
            assert waiting.result()
    with client.runner("serving") as run:
        for count in range(20):
            with pytest.raises(feedline.DataError):
                run(jpegs=[files[0], bytes(8 * MIB)])
            if count == 2:
                before = worker.usage()["megabytes"]
        assert worker.usage()["megabytes"] < before + 40
        run(jpegs=files[:1])
    usage_when(tight, memory_used=0, pipelines=0)
    assert "Traceback" not in worker.log


@slow
def test_a_users_function_in_a_branch_follows_each_kind_of_input(tight):
    @pipeline_def(batch_size=4, enable_conditionals=True)
    def branching():
        x = fn.external_source(name="x")
        if fn.external_source(name="double"):
            x = fn.python_function(x, function=extensions.scaled)
        return x, fn.python_function(x, function=extensions.length_unless, kwargs={"bad": [3]})

    tight.client.register("branching", branching())
    with tight.client.runner("branching", ragged=[0]) as run:
        for x in (np.float32([[1, 2], [3, 4]]), np.int16([[[1, 2]], [[3, 4]]])):
            assert_same(run(x=x, double=[False, True])[0], [x[0], 2 * x[1]])
        with pytest.raises(feedline.DataError, match=r"sample 1 of input 'x' and input 'double': .*3 will not do"):
            run(x=[np.float32([1]), np.float32([1, 2, 3])], double=[True, False])


@slow
def test_calls_past_the_limit_wait_for_their_turn(tight):
    message = header(tight.client)
    with Endpoint(tight.address).channel() as channel, tight.client.runner("echo", timeout=2) as run:
        held = [HeldCall(channel, message) for _ in range(MAX_RUNS)]
        with pytest.raises(feedline.LimitError, match=f"already has {MAX_RUNS} calls"):
            echoes(run)
        held.pop().finish()
        assert echoes(run)


@slow
def test_calls_go_on_when_workers_drain_freeze_and_die(own_service):
    workers = start(own_service, 3)
    with own_service.client.runner("echo") as run:
        assert echoes(run)
        draining = worker_in_use(run, workers)
        with Endpoint(draining.address).channel() as channel:
            held = HeldCall(channel, header(own_service.client))
            draining.process.terminate()
            eventually(lambda: echoes(run) and draining.address not in run._connections._open)
            assert held.finish() == b"\7" * 16
        assert draining.process.wait(60) == 0
        eventually(lambda: echoes(run) and len(run._connections._directory.workers) == 2)
        frozen = worker_in_use(run, workers)
        frozen.freeze()
        try:
            assert echoes(run)
        finally:
            frozen.kill()
        with own_service.client.runner("echo", timeout=2) as hasty:
            for worker in workers:
                worker.kill()
            with pytest.raises(feedline.UnavailableError, match="answered within 2 s: no connection to the worker"):
                echoes(hasty)
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(echoes, run)
            own_service.add_worker()
            assert waiting.result()
        own_service.control.kill()
        run._connections.try_refresh(0.1)
        assert echoes(run)


# A sample with 13 kills any process. One with 14 kills only a worker and not its spare, as a lack of memory might.
POISONED = """
import ctypes, os, resource
from feedline_server import cli
from feedline_server.engine.core import Engine

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
start, worker = Engine.start, os.getpid()

def poisoned_start(engine, batch, destination):
    if any(13 in fed.data or (14 in fed.data and os.getpid() == worker) for fed in batch.task.fed.values()):
        ctypes.string_at(0)
    return start(engine, batch, destination)

Engine.start = poisoned_start
cli.main()
"""


@slow
def test_a_sample_that_kills_workers_spares_the_fleet(own_service):
    workers = start(own_service, 4, program=[sys.executable, "-c", POISONED])
    with own_service.client.runner("echo") as run:
        with pytest.raises(feedline.DataError, match=r"sample 2 of input 'x': making it kills a process \(Segm"):
            run(x=[[1], [2, 3], [13]])
        eventually(lambda: sum(worker.process.poll() is None for worker in workers) == 3)
        with pytest.raises(feedline.UnavailableError, match="2 workers were lost while they had this call"):
            run(x=[14])
        eventually(lambda: sum(worker.process.poll() is None for worker in workers) == 1)
        assert echoes(run)


def test_an_address_that_is_no_worker_is_named_and_passed_over(client, monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        other = grpc.server(threads)  # gRPC itself answers for a method that a server lacks
        address = f"127.0.0.1:{other.add_insecure_port('127.0.0.1:0')}"
        other.start()
        (worker,) = client.workers()
        listed = [worker | {"address": address}]
        monkeypatch.setattr(Directory, "refresh", lambda directory, _: setattr(directory, "workers", listed))
        try:
            with pytest.raises(feedline.UnavailableError, match=f"within 1 s: .*{address}"):
                client.runner("echo", timeout=1)(x=[1])
            listed.append(worker | {"host": "elsewhere"})  # so that it comes second
            assert client.run("echo", x=[1])[0].tolist() == [1]
        finally:
            other.stop(None).wait()


@slow
def test_the_read_only_token_suffices_over_tls_and_no_other_does(tmp_path):
    locked, flags = Locked(tmp_path), ("--token", TOKEN, "--read-token", READ_TOKEN)
    with locked.serve(*flags, **locked.server, client_ca=locked.authority.path) as daemon:
        locked.url = daemon.wait_for(r"serving at (https://\S+);")[1]
        locked.connect().register("echo", echo())
        with locked.connect(READ_TOKEN).runner("echo") as run:
            assert echoes(run)
        for metadata in ([], [("authorization", f"Bearer {WRONG_TOKEN}")]):
            with locked.channel() as channel, pytest.raises(grpc.RpcError) as caught:
                next(WorkerServiceStub(channel).Run(iter([]), metadata=metadata))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@slow
@pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_gpu_worker_gives_what_a_gpu_in_this_process_does(kind, data_root, files):
    with emulated_gpu() if kind == "emulated" else contextlib.nullcontext(), Service(data_root) as service:
        service.add_worker(kind, "--idle-seconds", 0.1)
        service.client.register("serving", serving())
        service.client.register("pair", pair())
        local = serving()
        with service.client.runner("serving", framework="cupy") as run:
            for start, end in ((0, 3), (3, 4), (4, 9)):
                (images,) = run(jpegs=files[start:end], position=start)
                assert hasattr(images, "__cuda_array_interface__")
                assert_same([to_numpy(images)], [local.run(jpegs=files[start:end])[0].as_array()])
            with pytest.raises(feedline.DataError, match="sample 1 of input 'jpegs'"):
                run(jpegs=[files[0], files[1][: len(files[1]) // 2]])
        assert_same(service.client.run("pair", image=[IMAGE + 1], label=[4]), [IMAGE[None] + 1, np.array([4])])
        usage_when(service, memory_used=0, gpu_memory_used=0)


@slow
def test_the_commands_know_of_inputs(service, tmp_path):
    (tmp_path / "graph.json").write_text(json.dumps(serving().to_dict()))
    assert "takes jpegs" in feedline_says("register", "typed", tmp_path / "graph.json", FEEDLINE_CONTROL=service.url)
    assert "client.runner" in feedline_says("bench", "typed", status=1, FEEDLINE_CONTROL=service.url)
