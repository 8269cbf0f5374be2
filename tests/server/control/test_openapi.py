"""The OpenAPI spec, held against the running service."""

import os
import subprocess
import sys

import jsonschema_rs
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.harness.rest import GRAPH, changed, http_for

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
PIPELINE = "/v1/pipelines/{name}"
PRUNE = "/v1/prune"
SAMPLES = f"{PIPELINE}/samples"
PREVIEWS = f"{PIPELINE}/preview", f"{PIPELINE}/preview.png"


def test_answers_are_as_the_spec_says(own_service):
    spec = schemathesis.openapi.from_url(f"{own_service.url}/openapi.json")

    def status(method, path=PIPELINE, name="train", **parts):
        parts |= {"media_type": "application/json"} if "body" in parts else {}
        case = spec[path][method].Case(path_parameters={"name": name} if "{" in path else {}, **parts)
        return case.call_and_validate(checks=CHECKS, timeout=90).status_code

    missing, wait = changed(0, args={"file_root": "missing"}), {"wait": 60}
    assert [status("PUT", name="pending", body=missing), status("GET", name="pending")] == [202, 200]
    assert [status("GET", path, name="pending") for path in PREVIEWS] == [409, 409]
    own_service.add_worker()
    bodies = GRAPH, GRAPH, missing, GRAPH | {"outputs": ["images"] * 10_001}
    assert [status("PUT", body=body, query=wait) for body in bodies] == [201, 200, 422, 413]
    readable = set(spec) - {PRUNE}
    assert {status("GET", path, query={"indices": "0"} if path == SAMPLES else {}) for path in readable} == {200}
    assert status("PUT", body=GRAPH | {"seed": 1}, query=wait | {"graph": "false"}) == 201
    assert [status("POST", PRUNE, query=query) for query in ({}, {"name": "gone"}, {"keep": 0})] == [200, 404, 422]
    assert [status("GET", SAMPLES, query={"indices": indices}) for indices in ("52,0", "53", "1,x")] == [200, 404, 422]
    for path in PREVIEWS:
        queries = {"start": 52}, {"version": "gone"}, {"start": 53}, {"count": 65}
        assert [status("GET", path, query=query) for query in queries] == [200, 404, 422, 422]
    assert [status("GET", query={"graph": graph}) for graph in ("false", "maybe")] == [200, 422]
    assert [status("DELETE"), status("DELETE"), status("GET"), status("GET", f"{PIPELINE}/versions")] == [
        204,
        *[404] * 3,
    ]


def test_the_spec_takes_the_graphs_that_the_service_writes(service):
    with http_for(service) as http:
        body = http.get("/openapi.json").json()["paths"][PIPELINE]["put"]["requestBody"]["content"]["application/json"]
        assert http.put("/v1/pipelines/example", json=body["example"]).status_code == 201
    for graph in (body["example"], GRAPH, service.client.describe("train")["graph"]):
        jsonschema_rs.validate(body["schema"], graph)


def test_every_route_but_the_probes_takes_a_bearer_token(service):
    with http_for(service) as http:
        spec = http.get("/openapi.json").json()
    assert spec["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            guarded = path not in ("/healthz", "/readyz")
            assert ({"token": []} in operation.get("security", [])) == guarded
            assert ({"401", "403"} <= operation["responses"].keys()) == guarded


@pytest.mark.slow
def test_generated_requests_get_no_server_error_and_no_answer_outside_the_spec(own_service, tmp_path):
    own_service.add_worker()
    own_service.client.register("train", GRAPH)
    # Left out: a graph of the right form may still make no sense, and shorthands outside the form are taken.
    options = ["--checks=all", "--exclude-checks=positive_data_acceptance,negative_data_rejection"]
    options += ["--max-examples=100", "--seed=0", "--suppress-health-check=all", "--request-timeout=90"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{own_service.url}/openapi.json", *options]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"no_proxy": "*"}, capture_output=True, text=True)
    assert done.returncode == 0 and "Tested: 16" in done.stdout, done.stdout + done.stderr
    assert "Traceback" not in own_service.control.log + own_service.worker.log
