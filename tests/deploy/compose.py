"""Runs what `docker-compose config` makes of docker-compose.yml, in place of `docker compose up`.

Commands, variables, mounts and health checks are the file's own. Only the network differs: every name leads to
loopback, and every port is swapped for a free one.
"""

import contextlib
import graphlib
import json
import os
import re
import subprocess

from tests.deploy.containers import Container, run
from tests.deploy.tools import tool
from tests.harness.ports import free_port
from tests.harness.service import eventually
from tests.support import ROOT


def configuration(*profiles, **variables):
    command = [tool("docker-compose"), "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull]
    command += [*(f"--profile={profile}" for profile in profiles), "config", "--format", "json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("FEEDLINE_", "COMPOSE_"))}
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


class Project(contextlib.ExitStack):
    """Named volumes are folders in `folder`, which outlive the project. `volumes` puts some of them elsewhere."""

    def __init__(self, image, folder, volumes=(), **variables):
        super().__init__()
        self.services = configuration(**variables)["services"]
        self.replicas = {name: [] for name in self.services}
        self.image, self.folder, self.volumes = image, folder, dict(volumes)
        self.control_port = free_port()

    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name not in self.services:
                continue
            for other, need in needs[name].items():
                for replica in self.replicas[other] if need["required"] else self.replicas.get(other, []):
                    replica.wait_until(need["condition"])
            for _ in range(self.services[name].get("deploy", {}).get("replicas", 1)):
                self.start(name)
        return self

    def start(self, name):
        self.replicas[name].append(replica := self.enter_context(Replica(self, name)))
        return replica

    def mount(self, volume):
        source = volume["source"]
        if volume["type"] == "volume":
            if not (path := self.volumes.get(source, self.folder / source)).exists():
                self.image.new_volume(path, volume["target"])
            source = path
        return source, volume["target"], not volume.get("read_only")


class Replica(Container):
    def __init__(self, project, name):
        self._image, self._service = project.image, (service := project.services[name])
        assert service["build"]["target"] == "cpu"
        environment = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        own_ports = {value: free_port() for key, value in environment.items() if key.endswith("_PORT")}
        self.ports = own_ports | {str(project.services["control"]["ports"][0]["target"]): project.control_port}
        hostname = f"{name}-{len(project.replicas[name]) + 1}"
        hosts = project.folder / f"{hostname}.hosts"
        hosts.write_text(f"127.0.0.1 localhost {hostname} {' '.join(project.services)}\n")
        self._settings = {
            "mounts": [(hosts, "/etc/hosts", False), *map(project.mount, service["volumes"])],
            "environment": {key: self._on_loopback(value) for key, value in environment.items()},
            "tmpfs": service["tmpfs"],
            "read_only": service["read_only"],
            "hostname": hostname,
        }
        command = [*(service["entrypoint"] or self._image.entrypoint), *(service["command"] or [])]
        super().__init__(self._image, map(self._on_loopback, command), **self._settings)

    def execute(self, *command):
        return run(self._image, command, **self._settings)

    def is_healthy(self):
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        with Container(self._image, map(self._on_loopback, command), **self._settings) as check:
            return check.wait() == 0

    def wait_until(self, condition):
        if condition == "service_completed_successfully":
            assert self.wait() == 0
        else:
            assert condition == "service_healthy"
            eventually(lambda: self.process.poll() is not None or self.is_healthy(), 120)
            assert self.process.poll() is None

    def _on_loopback(self, text):
        text = re.sub(r"\b\d{4}\b", lambda port: str(self.ports.get(port[0], port[0])), text)
        return text.replace("0.0.0.0", "localhost")
