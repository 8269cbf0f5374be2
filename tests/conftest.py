import functools
import gc
import importlib.util
import os
import random
import shutil
import sys
from unittest import mock

import numpy as np
import pytest

pytest.register_assert_rewrite("tests.support", "tests.harness.service")
pytest_plugins = ["tests.harness.fixtures", "tests.scheduling"]

from feedline._core import timing  # noqa: E402
from feedline_server.engine.self_test import choose_gpu  # noqa: E402
from tests.emulation import emulated_gpu  # noqa: E402
from tests.harness.leftovers import ending_pipelines  # noqa: E402
from tests.server.native.guard import guard_native_arrays  # noqa: E402
from tests.support import make_dataset  # noqa: E402


def pytest_configure():
    guard_native_arrays()
    # Or a thread would go on renewing earlier tests' versions, while others count this process's memory and files.
    timing.HOLD_INTERVAL = 24 * 3600


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and "gpu" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="needs a real GPU; ask for it with -m gpu"))
        emulated = hasattr(item, "callspec") and item.callspec.params.get("device") == "emulated"
        if emulated and item.get_closest_marker("many_kernels"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """What has been imported stays, and each full garbage collection would go through all of it."""
    gc.collect()
    gc.freeze()


class _ModuleOnABareHost(pytest.Module):
    """A GPU host need not have what only other tests import. tests/test_bare_host.py sees that no GPU test is lost."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and not cause.name.startswith(("feedline", "tests")):
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.option.markexpr.split()[:1] == ["gpu"]:
        return _ModuleOnABareHost.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("frameworks"):
        _divide_the_cpu()
    if item.get_closest_marker("gpu"):
        choose_gpu("gpu", 0)  # its self-test runs once, and must not be seen by a test's patches


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Not a fixture, so that a test's pipelines end before its emulated GPU and its patches do."""
    with ending_pipelines():
        return (yield)


@functools.cache
def _divide_the_cpu():
    """For replicas and shardings. A framework takes this only before its first use, whichever test that is in."""
    if importlib.util.find_spec("tensorflow"):
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if importlib.util.find_spec("jax"):
        import jax

        jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_outside():
    """For the whole run, or a developer's token would lock the services that tests share."""
    settings = (
        "CONTROL JOB TOKEN TOKEN_FILE READ_TOKEN READ_TOKEN_FILE INSECURE "
        "TLS_CERT TLS_KEY CLIENT_CA CA_CERT CLIENT_CERT CLIENT_KEY"
    )
    launchers = "RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "TF_CONFIG"
    for name in (*launchers, *(f"FEEDLINE_{setting}" for setting in settings.split())):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _seeded():
    """A DataLoader without a seed draws one from PyTorch."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, on the emulated GPU and, under `-m gpu`, on a real one."""
    if request.param == "emulated":
        # With nothing to spare, each piece of a first batch is an allocation, whose end the emulation guards.
        with emulated_gpu(), mock.patch("feedline_server.engine.memory.arenas._MOST_SPARE_BYTES", 0):
            yield request.param
    else:
        yield request.param


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Holds `train`: 53 JPEGs of different sizes in four classes."""
    root = tmp_path_factory.mktemp("data")
    make_dataset(root / "train", 53)
    return root


@pytest.fixture(scope="session")
def cpu_image(tmp_path_factory):
    """What deploy/Dockerfile makes of the checkout."""
    from tests.deploy.dockerfile import build

    folder = tmp_path_factory.mktemp("image")
    yield build("cpu", folder)
    shutil.rmtree(folder)  # it is large, and pytest would keep it


@pytest.fixture(scope="session")
def kernel_cache(cpu_image, tmp_path_factory):
    """A volume that starts empty. Containers of all tests share it, so that kernels compile once."""
    return cpu_image.new_volume(tmp_path_factory.mktemp("volumes") / "cache", "/var/cache/feedline")


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow
