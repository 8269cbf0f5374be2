"""Runs the pods of Kubernetes manifests as processes, with their own commands, variables, mounts and probes.

A container's root is its working folder, which holds a link for each mount. Absolute paths are put under
/proc/self/cwd. So a path that one container tells another, as a worker does its socket's, works only if both mount the
same volume there. Addresses become the loopback, and declared ports free ones. Images, users and limits are not used.
"""

import concurrent.futures
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx

from tests.deploy import manifests
from tests.deploy.manifests import NAMESPACE, contents_of, of_kind, pod_spec, port_number
from tests.harness.ports import free_port
from tests.harness.proxy import Proxy
from tests.harness.service import EMULATED, FEEDLINE, eventually
from tests.support import ROOT

_ROOT = "/proc/self/cwd"
_PROGRAMS = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
_WILDCARDS = {"--host=0.0.0.0": "--host=127.0.0.1", "--host=::": "--host=::1"}
_PATIENCE_SECONDS = 240


class Cluster(contextlib.ExitStack):
    """One namespace. `claims` are the folders of claims that no manifest makes, and `image` those in every image."""

    def __init__(self, folder, claims, image=None, address="127.0.0.1"):
        super().__init__()
        self.folder, self.claims, self.image, self.address = folder, claims, image or {}, address
        self.objects, self.pods, self.services = [], [], {}
        self._threads = self.enter_context(concurrent.futures.ThreadPoolExecutor(32))

    def apply(self, objects):
        """Start their pods all at once, in no order, and return them."""
        self.objects += objects
        for claim in of_kind(objects, "PersistentVolumeClaim"):
            self.claims[claim["metadata"]["name"]] = self.new_folder()
        pods = [
            self.enter_context(Pod(self, workload, index))
            for workload in manifests.workloads(objects)
            for index in range(workload["spec"].get("replicas", workload["spec"].get("completions", 1)))
        ]
        self.pods += pods
        for service in of_kind(objects, "Service"):
            if service["spec"].get("clusterIP") != "None":
                self._route(service)
        for pod in pods:
            pod.started = self._threads.submit(pod.start)
        return pods

    def run(self, objects):
        """Apply them, and wait until Deployments' pods are ready and Jobs' have succeeded."""
        pods = self.apply(objects)
        for started in concurrent.futures.as_completed(pod.started for pod in pods):
            started.result()
        return pods

    def behind(self, service):
        return [pod for pod in self.pods if pod.workload in manifests.behind(self.objects, service)]

    def pods_of(self, workload):
        return [pod for pod in self.pods if pod.workload["metadata"]["name"] == workload]

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _route(self, service):
        (port,), pods = service["spec"]["ports"], self.behind(service)
        if len(pods) == 1:
            address = pods[0].address(port["targetPort"])
        else:
            address = self.enter_context(contextlib.closing(_InTurn(pods, port["targetPort"]))).address
        self.services[service["metadata"]["name"], port["port"]] = address


class _InTurn(Proxy):
    """Gives each connection to the next pod that is ready."""

    def __init__(self, pods, port):
        self._pods, self._turns = pods, itertools.count()
        super().__init__(port)
        self.address = f"127.0.0.1:{self.ports[port]}"

    def _port_for(self, target):
        ready = [pod for pod in self._pods if pod.ready] or self._pods
        return ready[next(self._turns) % len(ready)].port(target)


class Pod(contextlib.ExitStack):
    def __init__(self, cluster, workload, index):
        super().__init__()
        self.cluster, self.workload, self.index, self.spec = cluster, workload, index, pod_spec(workload)
        self.ready, self.containers = False, {}
        declared = [port for container in manifests.containers(workload) for port in container.get("ports", [])]
        self._ports = {port["containerPort"]: free_port() for port in declared}
        self.volumes = {volume["name"]: self._folder_of(volume) for volume in self.spec["volumes"]}
        self._starting = threading.Lock()
        self._deleted = False

    def start(self):
        for spec in self.spec.get("initContainers", []):
            container = self._start(spec)
            if spec.get("restartPolicy") == "Always":
                container.wait_for("startupProbe")
            else:
                container.wait_for_success()
        (spec,) = self.spec["containers"]
        self.main = self._start(spec)
        if self.workload["kind"] == "Job":
            self.main.wait_for_success()
        else:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                self.main.wait_for(probe)
            self.ready = True

    def port(self, port):
        return self._ports[port_number(self.workload, port)]

    def address(self, port):
        host = self.cluster.address
        return f"[{host}]:{self.port(port)}" if ":" in host else f"{host}:{self.port(port)}"

    def __exit__(self, *error):
        with self._starting:
            self._deleted = True
        return super().__exit__(*error)

    def _start(self, spec):
        with self._starting:
            assert not self._deleted
            self.containers[spec["name"]] = container = Container(self, spec)
            self.callback(container.remove)
        return container

    def _folder_of(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.cluster.claims[claim["claimName"]]
        folder = self.cluster.new_folder()
        if "emptyDir" not in volume:
            source = volume.get("secret") or volume["configMap"]
            kind, name = ("Secret", source["secretName"]) if "secret" in volume else ("ConfigMap", source["name"])
            files = contents_of(self.cluster.objects, kind, name)
            for item in source.get("items") or [{"key": key, "path": key} for key in files]:
                (folder / item["path"]).write_text(files[item["key"]])
        return folder


class Container:
    def __init__(self, pod, spec):
        self._pod, self._spec, self._cluster = pod, spec, pod.cluster
        self._root, self._log = self._cluster.new_folder(), self._cluster.new_folder() / "log"
        mounts = {
            mount["mountPath"]: pod.volumes[mount["name"]] / mount.get("subPath", "") for mount in spec["volumeMounts"]
        }
        for path, folder in (self._cluster.image | mounts).items():
            (link := self._root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)
        (self._root / "tmp").mkdir(exist_ok=True)
        self._root_at_start = self._files_in_root()
        self._variables = self._declared_variables()
        words = [*spec.get("command", ["feedline"]), *spec.get("args", [])]
        self.command = [_expand(word, self._variables) for word in words]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(**self._invocation(self.command), stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def exec(self, *command):
        """As `kubectl exec` does."""
        return manifests.output_of(subprocess.run(**self._invocation(command), capture_output=True, text=True))

    def passes(self, probe):
        """As for the kubelet, any certificate will do, and no token is sent."""
        call = self._spec[probe]["httpGet"]
        url = f"{call.get('scheme', 'HTTP').lower()}://{self._pod.address(call['port'])}{call['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, verify=False, trust_env=False).status_code == 200
        return False

    def wait_for(self, probe):
        def look():
            assert self.process.poll() is None, self.log
            return self.passes(probe)

        eventually(look, _PATIENCE_SECONDS)

    def wait_for_success(self):
        assert self.process.wait(_PATIENCE_SECONDS) == 0, self.log

    def remove(self):
        written = self._files_in_root() - self._root_at_start
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            self.process.wait()
            print(self.command, self.log, sep="\n")  # shown if the test failed
        assert not written, "its root is read-only"

    def _files_in_root(self):
        return {(folder, name) for folder, folders, files in os.walk(self._root) for name in folders + files}

    def _declared_variables(self):
        objects, variables = self._cluster.objects, {}
        if self._pod.spec.get("enableServiceLinks", True):
            for name, port in self._cluster.services:
                variables[f"{name.upper().replace('-', '_')}_PORT"] = f"tcp://{name}:{port}"
        for source in self._spec.get("envFrom", []):
            variables |= contents_of(objects, "Secret", source["secretRef"]["name"])
        for entry in self._spec.get("env", []):
            match entry:
                case {"value": text}:
                    value = _expand(text, variables)
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = contents_of(objects, "Secret", name)[key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = self._cluster.address
                case _:
                    raise NotImplementedError(entry)
            variables[entry["name"]] = value
        if self._pod.workload["spec"].get("completionMode") == "Indexed":
            variables["JOB_COMPLETION_INDEX"] = str(self._pod.index)
        return variables

    def _invocation(self, command):
        gpu = self._gpu()
        program = (_PROGRAMS | {"feedline": EMULATED if gpu else FEEDLINE})[command[0]]
        search = [str(ROOT), *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
        environment = {name: self._localise(value) for name, value in self._variables.items()} | {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(search),
            "TMPDIR": f"{_ROOT}/tmp",
            "HOME": f"{_ROOT}/var/cache/feedline",
            "EMULATED_GPU": gpu,
            "CUDA_VISIBLE_DEVICES": "",
        }
        return {"args": [*program, *map(self._localise, command[1:])], "env": environment, "cwd": self._root}

    def _gpu(self):
        """The name of its emulated GPU, if it has one. A pod's containers that name one claim have the same."""
        resources = self._spec.get("resources", {})
        for claim in resources.get("claims", []):
            return f"{self._cluster.pods.index(self._pod)} {claim['name']}"
        return self._root.name if "nvidia.com/gpu" in resources.get("limits", {}) else ""

    def _localise(self, text):
        for (name, port), address in self._cluster.services.items():
            text = re.sub(rf"(^|(?<=://)){name}(\.{NAMESPACE}\.svc)?:{port}$", address, text)
        if flag := re.fullmatch(r"(--[a-z-]*port=)(\d+)", text):
            return f"{flag[1]}{self._pod.port(int(flag[2]))}"
        return _WILDCARDS.get(text) or re.sub(r"^(--[a-z-]+=(?:file://)?)?/", rf"\1{_ROOT}/", text)


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], text)
