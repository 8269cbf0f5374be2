"""docker-compose.yml: what Compose makes of it, and its services running in the image that the Dockerfile builds."""

import re
import shlex
import shutil
import signal

import pytest

import feedline
from tests.deploy.compose import Project, configuration
from tests.deploy.dockerfile import stages
from tests.harness.service import eventually
from tests.support import ROOT

pytestmark = pytest.mark.deploy


def documented(project, ending):
    """Runs the page's `docker compose exec` command that ends so."""
    page = (ROOT / "docs/operations/containers.md").read_text()
    service, command = re.search(rf"docker compose exec (?:-T )?(\S+) ([^#)\n]*{ending})", page).groups()
    return project.replicas[service][0].execute(*shlex.split(command)).strip()


def connect(project, token):
    return feedline.connect(f"http://127.0.0.1:{project.control_port}", token=token)


def first_step(project):
    (trainer,) = project.replicas["trainer"]
    eventually(lambda: "Step 0," in trainer.log or trainer.process.poll() is not None, 600)
    return trainer


def test_the_gpu_profile_adds_a_worker_that_differs_only_in_its_device():
    assert set(configuration()["services"]) == {"tokens", "control", "worker", "trainer"}
    services = configuration("gpu")["services"]
    cpu, gpu = services["worker"], services["gpu-worker"]
    assert {key for key in cpu | gpu if cpu.get(key) != gpu.get(key)} == {"profiles", "build", "command", "deploy"}
    assert (gpu["build"]["target"], gpu["command"]) == ("cuda", ["--device", "gpu"])
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert services["trainer"]["depends_on"]["gpu-worker"]["condition"] == "service_healthy"


def test_every_service_is_built_here_and_confined():
    for service in configuration("gpu")["services"].values():
        assert service["build"]["target"] in stages() and (ROOT / service["build"]["dockerfile"]).is_file()
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        # With a name, Compose would first try to pull a stranger's image.
        assert not {"image", "user", "privileged", "ipc", "pid", "network_mode"} & service.keys()


def test_one_port_is_published_on_loopback_and_no_secret_is_in_the_file():
    services = configuration("gpu", FEEDLINE_PORT="9123", FEEDLINE_TOKEN="from-the-shell")["services"]
    published = [(name, port) for name, service in services.items() for port in service.get("ports", [])]
    assert [(name, port["host_ip"], port["published"]) for name, port in published] == [
        ("control", "127.0.0.1", "9123")
    ]
    assert services["control"]["environment"]["FEEDLINE_HOST"] == "0.0.0.0"
    names = {name for service in services.values() for name in service.get("environment", {})}
    assert not names & {"FEEDLINE_TOKEN", "FEEDLINE_READ_TOKEN", "FEEDLINE_INSECURE"}


def test_up_scale_down_and_up_again(cpu_image, kernel_cache, data_root, tmp_path):
    with Project(cpu_image, tmp_path, {"cache": kernel_cache}) as project:
        trainer = first_step(project.up())
        trainer.wait_for(r"Step 0, epoch 0: float16 \(32, 3, 224, 224\) over shm")
        workers = project.replicas["worker"]
        addresses = [f"127.0.0.1:{worker.ports['8401']}" for worker in workers]
        assert len(addresses) == 2
        for address in addresses:
            trainer.wait_for(f"comes from {address} over shm")
            trainer.wait_for(f"'{address}': [1-9]")

        read_token, token = documented(project, "/read-token"), documented(project, "/token")
        assert re.fullmatch("[0-9a-f]{64}", token) and re.fullmatch("[0-9a-f]{64}", read_token)
        assert "demo" in documented(project, "feedline list")
        with pytest.raises(feedline.AccessError, match="needs a token"):
            connect(project, "").pipelines()
        with pytest.raises(feedline.AccessError, match="read-only"):
            connect(project, read_token).delete("demo")
        version = connect(project, token).describe("demo")["version"]

        added = project.start("worker")
        added.wait_until("service_healthy")
        trainer.wait_for(f"comes from 127.0.0.1:{added.ports['8401']} over shm")
        assert workers[0].stop() == 0 and not workers[0].is_healthy()
        reports = trainer.log.count("Step")
        eventually(lambda: trainer.log.count("Step") > reports)
        # Whether a worker is late or still compiling depends on the machine. None may be lost or out of reach.
        slow = re.compile("late with a batch|is compiling|more for the worker")
        assert [line for line in re.findall("WARNING.*", trainer.log) if not slow.search(line)] == []

        assert [each.stop() for each in (trainer, *workers[1:], *project.replicas["control"])] == [0] * 4
        assert not list((tmp_path / "sockets").iterdir())
        assert not [each for replicas in project.replicas.values() for each in replicas if token in each.log]

    own_data = shutil.copytree(data_root / "train", tmp_path / "own")
    with Project(cpu_image, tmp_path, {"cache": kernel_cache}, FEEDLINE_DATA=str(own_data)) as project:
        trainer = first_step(project.up())
        assert "with 53 samples" in trainer.log and "over shm;" in trainer.log
        assert connect(project, read_token).describe("demo", version=version)["samples"] == 1024
        assert trainer.stop(signal.SIGINT) == 0


def test_each_project_makes_tokens_of_its_own(cpu_image, tmp_path):
    tokens = set()
    for folder in (tmp_path / "one", tmp_path / "other"):
        folder.mkdir()
        with Project(cpu_image, folder) as project:
            assert project.start("tokens").wait() == 0
        files = list((folder / "tokens").iterdir())
        assert {file.name: file.stat().st_mode & 0o777 for file in files} == {"token": 0o600, "read-token": 0o644}
        tokens |= {file.read_text() for file in files}
    assert len(tokens) == 4


def test_a_worker_is_unhealthy_until_it_has_joined(cpu_image, kernel_cache, tmp_path):
    with Project(cpu_image, tmp_path, {"cache": kernel_cache}) as project:
        assert project.start("tokens").wait() == 0
        worker = project.start("worker")
        worker.wait_for("will keep trying the control plane")
        assert not worker.is_healthy()
        project.start("control")
        worker.wait_until("service_healthy")
