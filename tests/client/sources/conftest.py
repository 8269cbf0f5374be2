import pytest

from tests.harness.service import Service

TOKEN = "full-" + "f" * 20


@pytest.fixture(scope="package")
def allowing(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("root"), env={"FEEDLINE_TOKEN": TOKEN}, token=TOKEN) as running:
        running.add_worker("cpu", "--allow-code", "--processes", 2)
        yield running
