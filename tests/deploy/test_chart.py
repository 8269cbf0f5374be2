"""What the chart makes of its values, and that its objects and the examples' fit each other."""

import functools
import json
import re

import pytest
import yaml

import feedline
from tests.deploy.manifests import (
    CHART,
    EXAMPLE_JOBS,
    LABELS_ONLY,
    VARIANTS,
    behind,
    containers,
    example,
    find,
    helm,
    may_call,
    of_kind,
    output_of,
    pod_labels,
    pod_spec,
    port_number,
    render,
    selects,
    workloads,
)
from tests.support import ROOT

pytestmark = pytest.mark.deploy

CLAIM = {"persistentVolumeClaim": {"claimName": "a"}}
# What the variants expect their user to have made.
OWN_SECRETS = {"own": {"token", "read-token"}, "database": {"url"}, "feedline-tls": {"tls.crt", "tls.key", "ca.crt"}}


@functools.cache
def rendered(variant):
    return render(VARIANTS[variant])


def daemons(objects):
    return [find(objects, "Deployment", f"feedline-{name}") for name in ("control", "worker")]


@pytest.mark.parametrize("values", [None, *VARIANTS.values()], ids=["defaults", *VARIANTS])
def test_helm_lint_passes(values):
    assert "0 chart(s) failed" in output_of(helm("lint", "--strict", CHART, values=values))


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == feedline.__version__


def test_workers_run_uploaded_code_only_if_asked():
    for variant, values in VARIANTS.items():
        arguments = [one.get("args", []) for each in workloads(rendered(variant)) for one in containers(each)]
        assert any("--allow-code" in own for own in arguments) == values.get("worker", {}).get("allowCode", False)


def test_the_manual_names_every_value():
    def names(prefix, schema):
        for key, inner in schema["properties"].items():
            yield from names(f"{prefix}{key}.", inner) if "properties" in inner else [(prefix, key)]

    manual = (ROOT / "docs/operations/kubernetes.md").read_text()
    values = set(names("", json.loads((CHART / "values.schema.json").read_text()))) - {("", "global")}
    assert len(values) > 50
    assert [name for name in values if not re.search(f"`({name[0]}|\\.)?{name[1]}`", manual)] == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "image is required"),
        ({"workers": {}}, "'workers' not allowed"),
        ({"worker": {"autoscaling": {"enable": True}}}, "'enable' not allowed"),
        ({"worker": {"resources": {"limit": {}}}}, "'limit' not allowed"),
        ({"worker": {"device": "cuda"}}, "/worker/device"),
        ({"worker": {"env": [{"name": "FEEDLINE_MEMORY", "value": 8_000_000_000}]}}, "/worker/env/0/value"),
        ({"worker": {"autoscaling": {"busy": 80}}}, "/worker/autoscaling/busy"),
        ({"control": {"replicas": 2}}, "control.replicas is 2, and SQLite serves only one"),
        ({"control": {"postgresql": {"existingSecret": "a"}, "storage": {"existingClaim": "b"}}}, "is for SQLite"),
        ({"tls": {"mutual": True}}, "tls.mutual needs a certificate"),
        ({"data": []}, "workers need a data root"),
        ({"data": [{"path": "/data"}]}, "data[0] must have either a url alone, or a path and a volume"),
        ({"data": [{"url": "s3://a", "path": "/data", "volume": CLAIM}]}, "data[0] must have either"),
        ({"data": [{"url": "ftp://a"}]}, "/data/0/url"),
        ({"data": [{"path": "/data", "volume": CLAIM}, {"path": "/data/", "volume": CLAIM}]}, "the path /data twice"),
        ({"data": [{"path": "/etc", "volume": CLAIM}]}, "read the worker's own /etc/feedline/tls"),
        ({"worker": {"volumeMounts": [{"name": "a", "mountPath": "/data/key"}]}}, "read the worker's own /data/key"),
        ({"data": [{"path": "/data", "volume": {"hostPath": {"path": "/mnt"}}}]}, "only behind a claim"),
        ({"worker": {"args": ["--drain-seconds=90"]}}, "Use the value worker.drainSeconds"),
        ({"worker": {"args": ["--port", "9000"]}}, "worker.args has --port"),
        ({"worker": {"gpu": {"claimTemplate": "a"}}}, "worker.device is cpu"),
        ({"worker": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "minReplicas is 9, above maxReplicas"),
        ({"worker": {"replicas": 0}}, "pipelines.train needs a worker"),
        ({"pipelines": {"train": {"json": LABELS_ONLY}}}, "pipelines.train must have either json alone, or python"),
        ({"pipelines": {"val": LABELS_ONLY}}, "/pipelines/val"),
        ({"pipelines": {"a b": {"json": LABELS_ONLY}}}, "'a b'"),
        ({"monitoring": {"serviceMonitor": True}, "networkPolicy": {"prometheus": []}}, "lets nobody scrape"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, message):
    done = helm("template", "feedline", CHART, values=values)
    assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_selectors_and_ports_find_their_own_pods(variant):
    objects = rendered(variant)
    neighbours = objects + render(VARIANTS[variant], release="other")
    for each in of_kind(objects, "Service", "Deployment", "PodDisruptionBudget", "NetworkPolicy"):
        spec, own = each["spec"], f"feedline-{each['metadata']['labels']['app.kubernetes.io/component']}"
        if each["kind"] == "Service":
            selected = behind(neighbours, each)
            assert [port_number(selected[0], port["targetPort"]) for port in spec["ports"]] in ([8400], [8402])
        else:
            selector = spec.get("selector") or spec["podSelector"]
            selected = [workload for workload in workloads(neighbours) if selects(selector, pod_labels(workload))]
        assert [workload["metadata"]["name"] for workload in selected] == [own]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_key_that_is_named_is_in_its_secret(variant):
    def references(node):
        if isinstance(node, dict):
            if node.keys() == {"name", "key"}:
                yield node["name"], node["key"]
            if "secretName" in node:
                yield from ((node["secretName"], item["key"]) for item in node.get("items", []))
        for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from references(inner)

    objects = rendered(variant)
    secrets = OWN_SECRETS | {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "Secret")}
    named = set(references(objects))
    assert len(named) >= 2 and all(key in secrets[name] for name, key in named)
    assert bool(of_kind(objects, "Secret")) != ("tokens" in VARIANTS[variant])


@pytest.mark.parametrize("variant", VARIANTS)
def test_containers_have_a_read_only_root_and_what_the_image_writes_to(variant):
    for workload in workloads(rendered(variant)):
        volumes = {volume["name"]: volume for volume in pod_spec(workload)["volumes"]}
        for container in containers(workload):
            mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert "emptyDir" in mounts["/tmp"] and "emptyDir" in mounts["/var/cache/feedline"]


def test_the_network_policy_admits_only_those_who_must_call():
    peers = [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"role": "trainer"}}}]
    objects = render({"networkPolicy": {"trainers": peers}})
    control, worker = daemons(objects)

    def open_to(labels, *namespace):
        ports = (control, 8400), (worker, 8401), (worker, 8402), (worker, 8403)
        return {port for target, port in ports if may_call(objects, target, port, labels, *namespace)}

    assert open_to({"role": "trainer"}, "elsewhere") == {8400, 8401, 8403}
    assert open_to({}, "monitoring") == {8400, 8402}
    assert all(open_to(pod_labels(own)) == {8400, 8401, 8403} for own in workloads(objects))
    assert open_to({}) == open_to(pod_labels(control), "elsewhere") == set()

    objects = render({"networkPolicy": {"trainers": [], "prometheus": []}})
    assert open_to({}) == open_to({}, "monitoring") == set()


@pytest.mark.parametrize("name", EXAMPLE_JOBS)
def test_the_default_policy_admits_the_examples_and_does_not_close_their_ports(name):
    objects, job = rendered("sqlite"), find(example(name), "Job")
    control, worker = daemons(objects)
    assert may_call(objects, control, 8400, pod_labels(job)) and may_call(objects, worker, 8401, pod_labels(job))
    assert may_call(objects, worker, 8403, pod_labels(job))
    assert not may_call(objects, worker, 8401, pod_labels(job), "elsewhere")
    assert may_call(objects, job, 8401, pod_labels(control)) and may_call(objects, job, 29500, pod_labels(job))


def test_the_training_jobs_ranks_can_find_rank_0():
    objects = example("training-job.yaml")
    job, service = find(objects, "Job"), find(objects, "Service")
    flags = dict(word.split("=") for word in containers(job)[0]["command"][1:])
    assert behind(objects, service) == [job] and service["spec"]["clusterIP"] == "None"
    assert pod_spec(job)["subdomain"] == service["metadata"]["name"]
    assert flags["--master-addr"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert int(flags["--nnodes"]) == job["spec"]["completions"] == job["spec"]["parallelism"]


def test_a_pod_outlasts_its_workers_draining_and_large_numbers_stay_whole():
    worker = daemons(rendered("every-field"))[1]
    (container,) = containers(worker)
    assert "--drain-seconds=2000000" in container["args"]
    assert pod_spec(worker)["terminationGracePeriodSeconds"] == 2_000_010
    assert pod_spec(worker)["securityContext"]["runAsUser"] == 1_000_680_000
    assert container["resources"]["limits"]["memory"] == 8_000_000_000
    texts = [each["data"].get("pipeline.json") for each in of_kind(rendered("every-field"), "ConfigMap")]
    assert [json.loads(text, parse_float=str) for text in texts if text] == [LABELS_ONLY] * 2


def test_data_roots_keep_their_order_and_are_only_read():
    worker = daemons(rendered("every-field"))[1]
    (container,) = containers(worker)
    roots = [word.removeprefix("--data-root=") for word in container["args"] if word.startswith("--data-root=")]
    assert roots == ["s3://bucket/images", "/data/a", "/data/b", "/mnt/bucket"]
    mounts = [mount for mount in container["volumeMounts"] if mount["mountPath"] in roots]
    assert [(mount.get("subPath"), mount["readOnly"]) for mount in mounts] == [("a", True), ("b", True), (None, True)]
    claims = [volume["persistentVolumeClaim"] for volume in pod_spec(worker)["volumes"] if CLAIM.keys() & volume]
    assert claims == [{"claimName": "training-data", "readOnly": True}]


def test_a_gpu_worker_asks_for_one_gpu_in_one_way():
    def asked(objects):
        worker = daemons(objects)[1]
        resources = containers(worker)[0]["resources"]
        devices = {name: count for name, count in resources["limits"].items() if "/" in name}
        return devices, resources.get("claims"), pod_spec(worker).get("resourceClaims")

    assert asked(rendered("sqlite")) == ({}, None, None)
    assert asked(rendered("gpu-autoscaled")) == ({"nvidia.com/gpu": 1}, None, None)
    sliced = render({"worker": {"device": "gpu", "gpu": {"resource": "nvidia.com/mig-1g.10gb"}}})
    assert asked(sliced) == ({"nvidia.com/mig-1g.10gb": 1}, None, None)
    claim = {"name": "gpu", "resourceClaimTemplateName": "one-gpu"}
    assert asked(rendered("gpu-by-claim")) == ({}, [{"name": "gpu"}], [claim])
    images = [containers(daemon)[0]["image"].rpartition(":")[2] for daemon in daemons(rendered("gpu-autoscaled"))]
    assert images == ["cpu", "cuda"]


def test_the_autoscaler_alone_sets_the_pools_size():
    objects = render({}, "--set", "worker.autoscaling.enabled=true,worker.autoscaling.starvation=0.07")
    spec = find(objects, "HorizontalPodAutoscaler")["spec"]
    pool = find(objects, spec["scaleTargetRef"]["kind"], spec["scaleTargetRef"]["name"])
    assert pool == daemons(objects)[1] and "replicas" not in pool["spec"]
    targets = {each["pods"]["metric"]["name"]: each["pods"]["target"]["averageValue"] for each in spec["metrics"]}
    assert targets == {"feedline_trainer_starvation": "70m", "feedline_worker_busy": "800m"}


def test_the_rules_and_the_dashboard_arrive_unchanged():
    objects = rendered("gpu-autoscaled")
    rules, dashboard = find(objects, "PrometheusRule"), find(objects, "ConfigMap", "feedline-dashboard")
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert json.loads(dashboard["data"]["feedline.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert all(each["metadata"]["labels"]["release"] == "a" for each in (rules, find(objects, "ServiceMonitor")))


def test_a_job_that_would_change_gets_a_new_name_also_without_a_revision():
    variants = {}, {}, {"image": "other"}, {"pipelines": {"train": {"function": "other"}}}
    names = [find(render(values), "Job")["metadata"]["name"] for values in variants]
    assert names[0] == names[1] and len(set(names)) == 3


def test_null_takes_back_a_pipeline_or_its_source():
    (source,) = of_kind(render({"pipelines": {"train": {"python": None, "json": LABELS_ONLY}}}), "ConfigMap")
    assert {name: json.loads(text) for name, text in source["data"].items()} == {"pipeline.json": LABELS_ONLY}
    assert of_kind(render({"pipelines": {"train": None}, "worker": {"replicas": 0}}), "Job", "ConfigMap") == []
