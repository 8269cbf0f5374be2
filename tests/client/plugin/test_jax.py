"""JAX arrays from the loader and from the iterator, on four CPU devices."""

import gc
import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def, types
from feedline._arrays.dlpack import GpuTensor, flat_at
from tests.client.plugin.iterator_pipelines import from_source, numbered
from tests.emulation import emulated_gpu, memory
from tests.support import ROOT, assert_same, whole_images

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def jax():
    import jax

    return jax


@pytest.fixture(scope="module")
def plugin(jax):
    import feedline.plugin.jax

    return feedline.plugin.jax


@pytest.fixture(params=["in-process", "service"])
def where(request):
    return {"service": request.getfixturevalue("service").url} if request.param == "service" else {}


@pytest.fixture(scope="module")
def slowly(jax):
    """Gives its argument back, but reads it only long after the call has returned."""

    @jax.jit
    def identity(array):
        delay = jax.lax.fori_loop(0, 100, lambda _, x: jax.numpy.tanh(x @ x), jax.numpy.ones((256, 256)))
        return jax.numpy.where(delay[0, 0] > 0, array, 0)

    return identity


def sharding_of(jax, shape, *spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(shape), ("data", "model")[: len(shape)])
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))


def contents(batches):
    return [(batch.indices.tolist(), *(np.asarray(output).tobytes() for output in batch)) for batch in batches]


def sharded_numbers(data_root):
    def numbers(shard_id, num_shards):
        files = sorted(data_root.glob("train/*/*.jpg"))[:16]
        return fn.readers.file(files=files, shard_id=shard_id, num_shards=num_shards, name="Reader")[1]

    return numbers


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_arrays_are_never_overwritten(jax, client, two_epochs, transport):
    with client.loader("train", framework="jax", transport=transport) as loader:
        kept = list(loader)
        assert contents(loader) == two_epochs[1]
    assert all(isinstance(output, jax.Array) for output in kept[0])
    assert contents(kept) == two_epochs[0]


def test_a_slot_is_kept_for_work_that_jax_has_queued(client, two_epochs, slowly):
    with client.loader("train", framework="jax", last_batch="drop") as loader:
        results = [slowly(images) for images, _ in loader]
        assert [np.asarray(result).tobytes() for result in results] == [images for _, images, _ in two_epochs[0][:6]]


@pytest.mark.parametrize(("transport", "zero_copy"), [("shm", None), ("shm", False), ("grpc", None)])
def test_dlpack_makes_no_copy(jax, client, monkeypatch, transport, zero_copy):
    shared, from_dlpack = [], jax.dlpack.from_dlpack

    def watched(array):
        result = from_dlpack(array)
        shared.append(result.unsafe_buffer_pointer() == array.ctypes.data)
        return result

    monkeypatch.setattr(jax.dlpack, "from_dlpack", watched)
    with client.loader("train", framework="jax", device="cpu", transport=transport, zero_copy=zero_copy) as loader:
        contents(loader)
    assert shared == [True] * 14


def test_ragged_outputs(client, jax, data_root):
    client.register("whole", whole_images())
    with client.loader("whole", framework="jax", ragged=0) as loader:
        images = [image for batch in loader for image in batch[0]]
    assert isinstance(images[0], jax.Array)
    assert_same(list(map(np.asarray, images)), list(whole_images(data_root / "train", batch_size=53).run()[0]))


def test_devices_and_shardings(jax, client, two_epochs):
    third, sharding = jax.devices("cpu")[2], sharding_of(jax, [4], "data")
    with jax.default_device(third), client.loader("train", framework="jax") as loader:
        batch = next(iter(loader))
    assert batch[0].devices() == {third} and batch.to("cpu")[0].devices() == {jax.devices("cpu")[0]}
    assert batch.to(sharding)[0].sharding == sharding
    with client.loader("train", framework="jax", device=sharding) as loader:
        batches = iter(loader)
        kept = [next(batches) for _ in range(6)]
        with pytest.raises(feedline.ArgumentError, match=r"\(5, 3, 96, 96\) does not fit .*last_batch='pad'"):
            next(batches)
    assert kept[0][0].sharding == sharding and contents(kept) == two_epochs[0][:6]
    with pytest.raises(feedline.DeviceError, match="not 'cuda:99'"):
        client.loader("train", framework="jax", device="cuda:99")


@pytest.mark.parametrize(("dtype", "large"), [("int64", -(2**31) - 1), ("uint64", 2**32), ("float64", 1e39)])
def test_64_bit_values_never_wrap_round(jax, plugin, dtype, large):
    def iterator():
        return plugin.DALIGenericIterator(from_source([np.array(row, dtype) for row in ([1, 2], [3, large])]), ["n"])

    narrowing = iterator()
    first = next(narrowing)["n"]
    assert (first.tolist(), first.dtype.itemsize) == ([1, 2], 4)
    with pytest.raises(feedline.DataError, match=f"'n' holds {re.escape(str(large))}.*jax_enable_x64"):
        next(narrowing)
    with jax.enable_x64():
        assert next(narrowing)["n"].tolist() == [3, large]


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, jax, monkeypatch):
    """JAX's first CPU device stands in for the emulated GPU, and so may read its memory."""
    if request.param == "gpu":
        yield
        return
    monkeypatch.setattr("feedline._arrays.jax._cuda_devices", lambda jax: jax.devices("cpu")[:1])
    monkeypatch.setattr("feedline._arrays.dlpack.DEVICE_TYPE", 1)
    with emulated_gpu(), memory.accessible():
        yield
        gc.collect()


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_gpu_batches_are_copied_before_their_buffer_is_reused(
    jax, client, two_epochs, gpu, transport, slowly, monkeypatch
):
    copier = feedline._arrays.jax._copier(jax)
    monkeypatch.setattr("feedline._arrays.jax._copier", lambda _: lambda view: copier(slowly(view)))
    with client.loader("train", framework="jax", device="cuda", transport=transport, zero_copy=True) as loader:
        kept = list(loader)
        for images, _ in loader:
            images.delete()  # as donating it does
        assert loader.stats()["upload"] == "ahead of the trainer"
    assert contents(kept) == two_epochs[0]


def test_gpu_outputs_that_are_ragged_or_64_bit(jax, client, data_root, gpu):
    @pipeline_def(batch_size=4)
    def wide():
        jpegs, labels = fn.readers.file(file_root=data_root / "train")
        return fn.decoders.image(jpegs), fn.cast(labels, dtype=types.INT64)

    client.register("wide", wide())
    images, labels = wide().run()
    with client.loader("wide", framework="jax", device="cuda", ragged=0) as loader:
        batch = next(iter(loader))
    assert_same([*map(np.asarray, batch[0]), np.asarray(batch[1])], [*images, labels.as_array().astype(np.int32)])


def test_gpu_memory_is_described_as_such():
    tensor = GpuTensor(flat_at(1 << 40, 6, np.dtype("float32")).reshape(2, 3), 0)
    assert tensor.__dlpack_device__() == (2, 0)
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(tensor)  # NumPy reads the device from the capsule, and refuses a GPU


def test_the_iterator_yields_a_dictionary(jax, plugin, data_root, where):
    options = {"reader_name": "Reader", "last_batch_policy": plugin.LastBatchPolicy.PARTIAL}
    with plugin.DALIGenericIterator(numbered(data_root, 5, 2), ["n"], **options, **where) as iterator:
        steps = [step for _ in range(2) for step in iterator]
    assert isinstance(steps[0]["n"], jax.Array)
    assert [step["n"].tolist() for step in steps] == [[[0], [1]], [[2], [3]], [[4]]] * 2


@pytest.mark.parametrize(
    ("mesh", "spec", "first"),
    [
        ([4], ["data"], [0, 1, 4, 5, 8, 9, 12, 13]),
        ([2, 2], ["data"], [0, 1, 2, 3, 8, 9, 10, 11]),
        ([2, 2], [("model", "data")], [0, 1, 4, 5, 8, 9, 12, 13]),
        ([4], [], [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_the_decorator_makes_a_pipeline_for_each_part(jax, plugin, data_root, where, mesh, spec, first):
    sharding = sharding_of(jax, mesh, *spec)
    decorator = plugin.data_iterator(output_map=["n"], reader_name="Reader", sharding=sharding, **where)
    with decorator(sharded_numbers(data_root))(batch_size=8) as iterator:
        steps = [step["n"] for step in iterator]
    assert steps[0].sharding == sharding and np.ravel(steps[0]).tolist() == first
    assert sorted(np.ravel(steps).tolist()) == list(range(16))
    for shard in steps[0].addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(steps[0])[shard.index])


def test_one_pipeline_is_cut_over_all_devices(jax, plugin, client, two_epochs):
    sharding = sharding_of(jax, [2, 2], "data", None, "model")
    graph = client.describe("train")["graph"]
    client.register("pictures", graph | {"outputs": graph["outputs"][:1], "output_names": ["images"]})
    with plugin.DALIGenericIterator("pictures", ["images"], sharding=sharding, service=client) as iterator:
        images = next(iterator)["images"]
    assert {shard.data.shape for shard in images.addressable_shards} == {(4, 3, 48, 96)}
    assert np.asarray(images).tobytes() == two_epochs[0][0][1]
    with pytest.raises(feedline.ArgumentError, match=r"'labels' of shape \(8, 1\) does not fit"):
        next(plugin.DALIGenericIterator("train", ["images", "labels"], sharding=sharding, service=client))


def test_devices_give_what_pmap_takes(jax, plugin, data_root):
    devices = jax.devices("cpu")[2:]
    create = plugin.data_iterator(sharded_numbers(data_root), ["n"], reader_name="Reader", devices=devices)
    numbers = next(create(batch_size=4))["n"]
    assert [shard.device for shard in numbers.addressable_shards] == devices
    assert jax.pmap(jax.numpy.sum, devices=devices)(numbers).tolist() == [0 + 1, 8 + 9]


def test_without_a_seed_only_a_pipeline_that_is_divided_keeps_0(jax, plugin):
    def first_draws(count):
        devices = jax.devices("cpu")[:count]
        create = plugin.data_iterator(lambda shard_id, num_shards: fn.random.uniform(), ["x"], 8, devices=devices)
        return next(create(batch_size=4))["x"].tolist()

    assert first_draws(2) == first_draws(2) and first_draws(1) != first_draws(1)


@pytest.mark.dali
@pytest.mark.parametrize(("shards", "pmap_compatible"), [(1, None), (1, True), (3, None)])
@pytest.mark.parametrize("policy", ["FILL", "DROP"])
def test_against_dali(plugin, data_root, shards, pmap_compatible, policy):
    import nvidia.dali.plugin.jax

    def read(library):
        pipelines = [
            numbered(data_root, 15, 2, library, shard_id=i, num_shards=shards, pad_last_batch=True)
            for i in range(shards)
        ]
        last = library.plugin.base_iterator.LastBatchPolicy[policy]
        options = {"reader_name": "Reader", "last_batch_policy": last, "pmap_compatible": pmap_compatible}
        iterator = library.plugin.jax.DALIGenericIterator(pipelines, ["n"], **options)
        return [(len(iterator), step["n"].dtype, step["n"].tolist()) for _ in range(3) for step in iterator]

    assert read(feedline) == read(nvidia.dali)


def test_bad_arguments(jax, plugin, data_root):
    sharding, numbers = sharding_of(jax, [4], "data"), sharded_numbers(data_root)
    pipelines = [numbered(data_root, 9, 3) for _ in range(3)]

    def iterator(count, **options):
        return next(plugin.DALIGenericIterator(pipelines[:count], ["n"], reader_name="Reader", **options))

    for call, message in [
        (lambda: iterator(3, sharding=sharding), "3 pipelines cannot share evenly"),
        (lambda: iterator(1, sharding=sharding), "3 rows cannot be cut into 4"),
        (lambda: iterator(1, sharding="data"), "must be a jax.sharding.Sharding"),
        (lambda: iterator(2, devices=jax.devices()[:1]), "1 devices for 2 pipelines"),
        (lambda: iterator(2, last_batch_policy=plugin.LastBatchPolicy.PARTIAL), "Use FILL or DROP"),
        (lambda: plugin.data_iterator(sharding=sharding, devices=jax.devices()), "Leave out 'devices'"),
        (lambda: plugin.data_iterator(devices=[0, 1]), "a list of JAX devices"),
        (lambda: plugin.data_iterator(numbers, ["n"], sharding=sharding)(batch_size=6), "multiple of the 4"),
        (lambda: plugin.data_iterator(lambda: 0, ["n"], sharding=sharding)(batch_size=4), "must take shard_id"),
    ]:
        with pytest.raises(feedline.ArgumentError, match=message):
            call()


def test_two_processes_share_an_epoch(service, two_epochs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, ROOT / "tests/harness/trainers/jax_process.py", service.url, address]
    processes = [subprocess.Popen([*command, number], stdout=subprocess.PIPE) for number in "01"]
    try:
        reports = [json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    order = [(indices, np.frombuffer(labels, np.int32).tolist()) for indices, _, labels in two_epochs[0]]
    for number, report in enumerate(reports):
        assert report["loader"] == [order[number][0], [16, 1]]
        assert report["divided"] == [order[number][1], [16, 1]]
        assert report["replicated"] == [order[0][1], [8, 1]]


def test_the_example_learns(service):
    command = [sys.executable, ROOT / "examples/train_jax.py", "train", "--control", service.url, "--epochs", "15"]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    output = subprocess.check_output(command, text=True, env=environment)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 15 and losses[-1] < losses[0] / 2


def test_a_decorated_function_resumes_from_checkpoints(jax, plugin, data_root, where):
    @plugin.data_iterator(output_map=["n"], reader_name="R", auto_reset=True, devices=jax.devices()[:2], **where)
    def batches(shard_id, num_shards):
        shard = {"shard_id": shard_id, "num_shards": num_shards}
        return fn.readers.file(file_root=data_root / "train", random_shuffle=True, name="R", **shard)[1]

    with batches(batch_size=16, num_threads=1) as first:
        list(first), next(first)
        with batches(batch_size=16, num_threads=1, checkpoints=first.checkpoints()) as again:
            for _ in range(2):
                assert [step["n"].tolist() for step in again] == [step["n"].tolist() for step in first] != []
