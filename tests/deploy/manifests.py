"""The chart's and the examples' objects, and Kubernetes' rules for how one refers to another."""

import base64
import json
import os
import subprocess
import tempfile

import yaml

from tests.deploy.tools import tool
from tests.support import ROOT

CHART, EXAMPLES = ROOT / "deploy/helm/feedline", ROOT / "deploy/examples"
EXAMPLE_JOBS = sorted(path.name for path in EXAMPLES.glob("*-job.yaml"))
NAMESPACE = "training"

LABELS_ONLY = {
    "batch_size": 8,
    "seed": 20_000_000,
    "nodes": [{"op": "readers.file", "args": {"file_root": "train"}, "outputs": ["jpegs", "labels"]}],
    "outputs": ["labels"],
}
TLS = {"existingSecret": "feedline-tls"}
POSTGRESQL = {"replicas": 2, "postgresql": {"existingSecret": "database"}}
_POD_FIELDS = {
    "podSecurityContext": {"runAsUser": 1_000_680_000, "supplementalGroups": [2_000_000]},
    "podLabels": {"team": "vision", "app.kubernetes.io/component": "mine"},
    "podAnnotations": {"example.com/owner": "vision"},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "envFrom": [{"secretRef": {"name": "own"}}],
    "volumes": [{"name": "key", "secret": {"secretName": "own"}}],
    "volumeMounts": [{"name": "key", "mountPath": "/etc/key"}],
    "serviceAccountName": "default",
    "priorityClassName": "system-cluster-critical",
    "nodeSelector": {"pool": "data"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack", "labelSelector": {}}]
        }
    },
}
# Each is laid over deploy/examples/values.yaml.
VARIANTS = {
    "sqlite": {},
    "postgresql-and-tls": {
        "control": POSTGRESQL,
        "tls": TLS | {"mutual": True},
        "tokens": {"existingSecret": "own"},
        "monitoring": {"serviceMonitor": True},
    },
    "gpu-autoscaled": {
        "worker": {"device": "gpu", "image": "registry.example.com/feedline:cuda", "autoscaling": {"enabled": True}},
        "monitoring": {"serviceMonitor": True, "prometheusRule": True, "dashboard": True, "labels": {"release": "a"}},
    },
    "gpu-by-claim": {"worker": {"device": "gpu", "gpu": {"claimTemplate": "one-gpu"}}, "ipv6": True, "tls": TLS},
    "sidecars-only": {
        "worker": {"replicas": 0},
        "data": [],
        "pipelines": None,
        "control": {"storage": {"existingClaim": "registry"}},
        "networkPolicy": {"enabled": False},
    },
    "every-field": {
        "imagePullSecrets": ["own"],
        "data": [
            {"url": "s3://bucket/images"},
            {"path": "/data/a", "volume": {"persistentVolumeClaim": {"claimName": "training-data"}}, "subPath": "a"},
            {"path": "/data/b", "volume": {"persistentVolumeClaim": {"claimName": "training-data"}}, "subPath": "b"},
            {"path": "/mnt/bucket", "volume": {"csi": {"driver": "bucket.example.com"}}},
        ],
        "pipelines": {"_Labels.v2": {"json": LABELS_ONLY}, "x" * 128: {"json": json.dumps(LABELS_ONLY)}},
        "control": _POD_FIELDS | {"storage": {"storageClassName": "fast", "size": "1Ti"}},
        "worker": _POD_FIELDS
        | {
            "args": ["--file-cache=2GiB"],
            "allowCode": True,
            "maxUnavailable": "25%",
            "drainSeconds": 2_000_000,
            "resources": {"limits": {"memory": 8_000_000_000}},
        },
    },
}


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """With none of the user's clusters or settings. `values` are laid over the examples' and an image."""
    with tempfile.TemporaryDirectory() as home:
        if values is not None:
            with open(f"{home}/values.json", "w") as file:
                json.dump({"image": "registry.example.com/feedline:cpu"} | values, file)
            arguments += ("--values", EXAMPLES / "values.yaml", "--values", file.name)
        environment = {"HOME": home, "KUBECONFIG": str(kubeconfig)}
        return subprocess.run([tool("helm"), *arguments], env=environment, capture_output=True, text=True)


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(values, *arguments, release="feedline"):
    return _parse(output_of(helm("template", release, CHART, "--namespace", NAMESPACE, *arguments, values=values)))


def example(name, tls=False):
    text = (EXAMPLES / name).read_text()
    return _parse(text.replace("#tls ", "") if tls else text)


def _parse(text):
    return [each for each in yaml.safe_load_all(text) if each]


def secret(name, contents):
    data = {key: base64.b64encode(text.encode()).decode() for key, text in contents.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def find(objects, kind, name=None):
    found = [each for each in of_kind(objects, kind) if name in (None, each["metadata"]["name"])]
    assert len(found) == 1, f"there are {len(found)} objects of the kind {kind} called {name}"
    return found[0]


def contents_of(objects, kind, name):
    """Of a Secret or a ConfigMap, as text."""
    data = find(objects, kind, name)["data"]
    return {key: base64.b64decode(value).decode() if kind == "Secret" else value for key, value in data.items()}


def workloads(objects):
    return of_kind(objects, "Deployment", "Job")


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def pod_labels(workload):
    given = workload["spec"]["template"].get("metadata", {}).get("labels", {})
    return given | ({"batch.kubernetes.io/job-name": workload["metadata"]["name"]} if workload["kind"] == "Job" else {})


def containers(workload):
    return [*pod_spec(workload).get("initContainers", []), *pod_spec(workload)["containers"]]


def port_number(workload, port):
    """The number of a port that a container declares, given by its name or its number."""
    declared = [each for container in containers(workload) for each in container.get("ports", [])]
    (number,) = [each["containerPort"] for each in declared if port in (each["name"], each["containerPort"])]
    return number


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def behind(objects, service):
    """The workloads whose pods it sends calls to."""
    return [each for each in workloads(objects) if service["spec"]["selector"].items() <= pod_labels(each).items()]


def may_call(objects, workload, port, labels, namespace=NAMESPACE):
    """Whether the network policies let a pod with these labels, in that namespace, reach the workload's port."""

    def admits(peer):
        where = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}})
        in_namespace = selects(where, {"kubernetes.io/metadata.name": namespace})
        return in_namespace and selects(peer.get("podSelector", {}), labels)

    specs = [policy["spec"] for policy in of_kind(objects, "NetworkPolicy")]
    isolating = [spec for spec in specs if selects(spec["podSelector"], pod_labels(workload))]
    rules = [rule for spec in isolating for rule in spec["ingress"] if {"port": port} in rule["ports"]]
    return not isolating or any(not rule.get("from") or any(map(admits, rule["from"])) for rule in rules)
