import json
import re
import subprocess

import httpx
import pytest
import yaml

from tests.deploy.tools import tool
from tests.harness.monitoring import monitor_of, scrape, training
from tests.harness.ports import free_port
from tests.harness.service import Daemon, Service, eventually
from tests.support import ROOT, recipe

pytestmark = pytest.mark.deploy

ALERTS = ROOT / "deploy/helm/feedline/files/alerts.yaml"
DASHBOARD = ROOT / "deploy/helm/feedline/files/dashboard.json"
CASES = ROOT / "tests/deploy/alert_cases.yaml"
MANUAL = (ROOT / "docs/operations/monitoring.md").read_text(encoding="utf-8")


def promtool(*arguments, text=None):
    done = subprocess.run([tool("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(text):
    return set(re.findall(r"\bfeedline_[a-z_]+", text))


@pytest.fixture(scope="module")
def busy(data_root):
    with Service(data_root) as service:
        service.urls = [service.url, monitor_of(service.add_worker("cpu", "--metrics-port", 0))]
        service.client.register("train", recipe(size=96))
        with training(service.client, "train", 0.01):
            eventually(lambda: any(loader["limit"] for loader in service.client.loaders()))
            yield service


def test_every_alert_fires_when_it_should_and_is_documented():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", CASES)
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    firing = {check["alertname"] for check in checks if "exp_alerts" in check}
    assert {rule["alert"] for rule in group["rules"]} == firing == set(re.findall(r"`(Feedline[A-Z]\w+)`", MANUAL))


def test_the_metrics_are_well_formed_and_are_those_that_the_rules_and_the_manual_name(busy):
    for url in busy.urls:
        promtool("check", "metrics", text=httpx.get(f"{url}/metrics", trust_env=False).text)
    exported = names_in(" ".join(sample.name for url in busy.urls for sample in scrape(url)))
    assert names_in(ALERTS.read_text() + DASHBOARD.read_text()) <= exported == names_in(MANUAL)


def test_prometheus_has_data_for_every_panel(busy, tmp_path):
    targets = [url.removeprefix("http://") for url in busy.urls]
    job = {"job_name": "feedline", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (tmp_path / "config").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address={address}",
    ]

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$namespace", ".*").replace("$pipeline", ".*")
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False).json()
        assert answer["status"] == "success", answer
        return any(float(series["value"][1]) >= 0 for series in answer["data"]["result"])

    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    assert queries
    with Daemon(*flags, program=[tool("prometheus")]) as prometheus:
        prometheus.wait_for("ready to receive web requests")
        for query in queries:
            print(query)
            eventually(lambda query=query: has_data(query))
