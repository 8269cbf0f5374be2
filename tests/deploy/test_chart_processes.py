"""The commands, variables and probes of the rendered chart and the examples, run as processes."""

import json
import re
import ssl
from pathlib import Path

import httpx
import pytest

import feedline
from tests.deploy.manifests import (
    EXAMPLES,
    LABELS_ONLY,
    NAMESPACE,
    POSTGRESQL,
    TLS,
    containers,
    contents_of,
    example,
    find,
    of_kind,
    render,
    secret,
    selects,
)
from tests.deploy.pods import Cluster
from tests.harness.certificates import Authority
from tests.harness.postgres import Postgres
from tests.harness.service import contents, eventually, from_two, read_until
from tests.harness.stores import KEY_ID, SECRET, no_cloud, store  # noqa: F401
from tests.support import ROOT, recipe

pytestmark = pytest.mark.deploy

MONITORED = {"monitoring": {"serviceMonitor": True}}


def cluster_with_data(folder, data_root, **options):
    return Cluster(folder, {"training-data": data_root}, **options)


def tls_secret(authority):
    """With the names that docs/operations/kubernetes.md asks for, and the address that stands for them here."""
    paths = *authority.issue("feedline", f"feedline.{NAMESPACE}.svc", "feedline", "127.0.0.1"), authority.path
    texts = [Path(path).read_text() for path in paths]
    return secret("feedline-tls", dict(zip(("tls.crt", "tls.key", "ca.crt"), texts, strict=True)))


def reader(cluster, **options):
    token = contents_of(cluster.objects, "Secret", "feedline-tokens")["read-token"]
    return feedline.connect(cluster.services["feedline", 8400], token=token, **options)


def assert_fed(pod, transport, workers):
    rate, over, source = re.search(r"Rate +([\d,]+) samples/s.*\nTransport +(\w+) from (\S+)\.", pod.main.log).groups()
    assert rate != "0" and over == transport and source in [worker.address("grpc") for worker in workers]


def scrape(cluster):
    """As the ServiceMonitor tells Prometheus to. Gives the names of each pod's workload and of its metrics."""

    def text_of(reference):
        return contents_of(cluster.objects, "Secret", reference["name"])[reference["key"]]

    def get(endpoint, address):
        context, extensions = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), {}
        if tls := endpoint.get("tlsConfig"):
            context.load_verify_locations(cadata=text_of(tls["ca"]["secret"]))
            (pair := cluster.new_folder() / "pem").write_text(
                text_of(tls["cert"]["secret"]) + text_of(tls["keySecret"])
            )
            context.load_cert_chain(pair)
            extensions["sni_hostname"] = tls["serverName"]
        headers = {"authorization": f"Bearer {text_of(endpoint['authorization']['credentials'])}"}
        with httpx.Client(verify=context, headers=headers, trust_env=False, timeout=60) as http:
            answer = http.get(f"{endpoint['scheme']}://{address}{endpoint['path']}", extensions=extensions)
        return set(re.findall(r"^\w+", answer.raise_for_status().text, re.MULTILINE))

    monitor = find(cluster.objects, "ServiceMonitor")["spec"]
    return [
        (pod.workload["metadata"]["name"], get(endpoint, pod.address(port["targetPort"])))
        for service in of_kind(cluster.objects, "Service")
        if selects(monitor["selector"], service["metadata"].get("labels", {}))
        for endpoint in monitor["endpoints"]
        for port in service["spec"]["ports"]
        if port["name"] == endpoint["port"]
        for pod in cluster.behind(service)
    ]


@pytest.fixture(scope="module")
def release(tmp_path_factory, data_root):
    """The examples' release, with a second pipeline. Its image is that of trainer.Dockerfile."""
    source, target = re.search(r"COPY examples/(\S+) (\S+)", (EXAMPLES / "trainer.Dockerfile").read_text()).groups()
    image = {target + source: ROOT / "examples" / source}
    with cluster_with_data(tmp_path_factory.mktemp("pods"), data_root, image=image) as cluster:
        cluster.run(render(MONITORED | {"pipelines": {"labels": {"json": LABELS_ONLY}}}))
        yield cluster


def test_the_declared_pipelines_and_the_workers_addresses_are_listed(release):
    (control,) = release.pods_of("feedline-control")
    listed = json.loads(control.main.exec("feedline", "list", "--json"))
    described = {each["name"]: (each["status"], each["samples"], each["seed"]) for each in listed["pipelines"]}
    assert described == {"labels": ("ready", 53, 20_000_000), "train": ("ready", 53, 7)}
    addresses = {pod.address("grpc") for pod in release.pods_of("feedline-worker")}
    assert {worker["address"] for worker in listed["workers"]} == addresses and len(addresses) == 2
    assert all(json.loads(line) for line in control.main.log.splitlines())


def test_the_read_token_only_reads(release):
    with pytest.raises(feedline.AccessError, match="read-only"):
        reader(release).delete("train")


def test_the_bench_job_is_fed_over_the_network(release):
    (pod,) = release.run(example("bench-job.yaml"))
    assert_fed(pod, "tcp", release.pods_of("feedline-worker"))


def test_the_training_job_learns_on_two_ranks(release, tmp_path):
    objects = example("training-job.yaml")
    (trainer,) = containers(find(objects, "Job"))
    # PyTorch's TCP store listens on every interface, so the ranks meet in files.
    release.image["/meeting"] = tmp_path
    trainer["command"] += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=/meeting/nodes"]
    trainer["command"] += ["--local-addr=127.0.0.1"]
    trainer["args"] += ["--dist-url=file:///meeting/ranks"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    trainer["env"] += [{"name": name, "value": value} for name, value in loopback.items()]

    ranks = [pod.main for pod in release.run(objects)]
    assert all(f"--node-rank={number}" in rank.command for number, rank in enumerate(ranks))
    assert all("images/s over tcp" in rank.log for rank in ranks)
    # Only rank 0 prints them, so two runs of one rank each would give twice as many.
    losses = [float(loss) for rank in ranks for loss in re.findall(r"loss (\S+)", rank.log)]
    assert len(losses) == 10 and losses[-1] < 0.8 * losses[0]


def test_prometheus_would_get_the_gauges_that_the_autoscaler_needs(release):
    autoscaler = find(render({"worker": {"autoscaling": {"enabled": True}}}), "HorizontalPodAutoscaler")["spec"]
    gauges = {metric["pods"]["metric"]["name"] for metric in autoscaler["metrics"]}
    pool = autoscaler["scaleTargetRef"]["name"]
    scraped = [(name, gauges <= metrics) for name, metrics in scrape(release)]
    assert sorted(scraped) == [("feedline-control", False), (pool, True), (pool, True)]


def test_a_trainer_reads_on_while_the_pods_are_replaced(release):
    (control,), workers = release.pods_of("feedline-control"), release.pods_of("feedline-worker")
    client = reader(release)
    version = client.describe("train")["version"]
    with client.loader("train", batch_size=8) as loader:
        want = contents(loader)
        read_until(loader, want, from_two)
        for pod in (*workers, control):
            old = pod.main.process
            old.terminate()
            read_until(loader, want, lambda _, old=old: old.poll() is not None)
            assert old.returncode == 0 and not pod.main.passes("readinessProbe")
            pod.start()
    assert client.describe("train")["version"] == version


def test_replicas_on_postgresql_feed_a_trainer_under_mutual_tls(tmp_path, data_root):
    authority = Authority(tmp_path / "authority")
    own = authority.for_client()
    job = example("bench-job.yaml", tls=True)
    containers(job[0])[0]["env"] += [{"name": f"FEEDLINE_{name.upper()}", "value": f"/{name}"} for name in own]
    mounted = {f"/{name}": path for name, path in own.items()}
    with Postgres() as postgres, cluster_with_data(tmp_path, data_root, image=mounted) as cluster:
        cluster.apply([tls_secret(authority), secret("database", {"url": postgres.new_database()})])
        cluster.run(
            render(MONITORED | {"control": POSTGRESQL, "tls": TLS | {"mutual": True}, "worker": {"replicas": 1}})
        )
        assert_fed(*cluster.run(job), "tcp", cluster.pods_of("feedline-worker"))
        assert sorted(name for name, _ in scrape(cluster)) == ["feedline-control"] * 2 + ["feedline-worker"]
        with pytest.raises(feedline.AccessError, match="client certificate"):
            reader(cluster, ca_cert=authority.path).workers()

        replicas = [pod.main for pod in cluster.pods_of("feedline-control")]
        with postgres.down():
            eventually(lambda: not any(replica.passes("readinessProbe") for replica in replicas))
            assert all(replica.passes("livenessProbe") for replica in replicas)


def test_a_pool_on_ipv6_reads_a_bucket_with_credentials_from_a_secret(tmp_path, data_root, store):  # noqa: F811
    credentials = {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": store.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    values = {
        "ipv6": True,
        "data": [{"url": store.upload(data_root, scheme="s3")}],
        "worker": {"replicas": 1, "envFrom": [{"secretRef": {"name": "bucket"}}]},
    }
    with Cluster(tmp_path, {}, address="::1") as cluster:
        cluster.run([secret("bucket", credentials), *render(values)])
        with reader(cluster).loader("train") as loader:
            assert [images.shape for images, _ in loader] == [(53, 3, 224, 224)]
            assert loader.stats()["worker"].startswith("[::1]:") and loader.transport == "tcp"
    assert all(KEY_ID in request.headers["Authorization"] for request in store.requests)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_the_sidecar_feeds_its_trainer_on_their_gpu(tmp_path, data_root, tls):
    values = {
        "tls": TLS if tls else {},
        "worker": {"device": "gpu", "replicas": 1},
        # The emulated GPU would take minutes over the examples' own.
        "pipelines": {"train": {"python": None, "json": recipe(batch_size=2, size=16).to_dict()}},
    }
    authority = Authority(tmp_path / "authority")
    with cluster_with_data(tmp_path, data_root) as cluster:
        cluster.run([tls_secret(authority), *render(values)])
        (pod,) = cluster.run(example("sidecar-job.yaml", tls))
        assert_fed(pod, "cuda", [pod])
        assert pod.containers["worker"].passes("livenessProbe")

        # Other trainers use it as they do the pool, so it must be open to them.
        with reader(cluster, ca_cert=authority.path if tls else None).loader("train") as loader:
            eventually(lambda: next(iter(loader)) and from_two(loader.stats()))
            assert pod.address("grpc") in loader.stats()["workers"] and loader.transport == "tcp"
