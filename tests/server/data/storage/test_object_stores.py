"""S3 as moto speaks it, in-process and through a real worker, and a worker on storage that fails now and then."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import contextlib
import datetime
import json
import re
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest
import typer
from typer.testing import CliRunner

import feedline
from feedline_server.cli import options
from feedline_server.data.storage.stores.signing import Signer
from feedline_server.graph.context import MismatchError, StorageError
from tests.harness.service import Service
from tests.harness.stores import KEY_ID, SECRET, moto, no_cloud, s3, store  # noqa: F401
from tests.server.data.storage.samples import ODD_NAMES, Samples
from tests.server.ops.readers.files import entries, listing_of, reader, write
from tests.support import ROOT

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("variable", "roots"),
    [
        ("/data:my set", ["/data", "my set"]),
        ("s3://b/p:/data:gs://b:s3://c", ["s3://b/p", "/data", "gs://b", "s3://c"]),
        (
            "data:http://h:81/p:https://[::1]:82:http://h:2024-set",
            ["data", "http://h:81/p", "https://[::1]:82", "http://h", "2024-set"],
        ),
        ("http://me:hush@h/p", ["http://me:hush@h/p"]),
        (":", None),
    ],
)
def test_the_variable_is_split_at_colons_but_not_inside_a_url(variable, roots):
    app, got = typer.Typer(), []

    @app.command()
    def command(data_root: options.DataRoots):
        got.append(data_root)

    assert CliRunner().invoke(app, env={"FEEDLINE_DATA_ROOT": variable}).exit_code == (0 if roots else 2)
    CliRunner().invoke(app, ["--data-root", "s3://b/a:b"], env={"FEEDLINE_DATA_ROOT": variable})
    assert got == [roots] * bool(roots) + [["s3://b/a:b"]]


@pytest.mark.parametrize("token", [None, "session/token=="])
def test_signatures_are_botocores(no_cloud, token):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    for path in (quote(f"/bucket/{name}") for name in ODD_NAMES):
        request = AWSRequest("GET", f"http://store.test:9000{path}")
        S3SigV4Auth(Credentials(KEY_ID, SECRET, token), "s3", "eu-west-3").add_auth(request)
        now = datetime.datetime.fromisoformat(request.headers["X-Amz-Date"]).timestamp()
        lines = Signer(KEY_ID, SECRET, token, "eu-west-3", "store.test:9000", now).headers(path)
        ours = {name.lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
        assert ours == {"host": "store.test:9000"} | {name.lower(): value for name, value in request.headers.items()}


@slow
def test_a_listing_of_several_pages(s3):
    names = [f"cat/{number:04}.jpg" for number in range(1003)] + [
        f"dog/{name}" for name in ODD_NAMES if "/" not in name
    ]
    url = s3.put({f"set/{name}": name.encode() for name in names} | {"set/": b"", "set/cat/": b"", "set2/a.jpg": b"1"})
    listing = listing_of(url, file_root="set")
    assert entries(listing) == [[name, int(name.startswith("dog"))] for name in sorted(names)]
    assert listing.sizes.tolist() == [len(name) for name in sorted(names)]


@slow
def test_ranges_and_errors_as_moto_gives_them(s3):
    files = {name: name.encode() for name in ODD_NAMES} | {"empty": b""}
    samples = Samples(url := s3.put(files), files)
    assert samples.read() == list(files.values())
    assert Samples(url, ["100%.jpg"], [(3, 2), (0, 1), (8, 0)]).read() == [b"%.", b"1", b""]
    bucket = url.removeprefix("s3://")
    s3.client.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key} for key in files]})
    assert samples.error("No such file") == (MismatchError, 0)
    s3.client.delete_bucket(Bucket=bucket)
    assert samples.error("bucket .* does not exist") == (StorageError, 0)


@contextlib.contextmanager
def checking_signatures(server):
    httpx.post(f"{server.endpoint}/moto-api/reset-auth", content="0").raise_for_status()
    try:
        yield
    finally:
        httpx.post(f"{server.endpoint}/moto-api/reset-auth", content="inf").raise_for_status()


@slow
def test_moto_accepts_the_signatures_of_a_profile_that_may_only_read(s3, no_cloud, tmp_path):
    files = {name: name.encode() for name in ODD_NAMES}
    url, iam = s3.put(files), s3.client_of("iam")
    iam.create_user(UserName="reader")
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"}]}
    iam.put_user_policy(UserName="reader", PolicyName="read", PolicyDocument=json.dumps(policy))
    key = iam.create_access_key(UserName="reader")["AccessKey"]
    profile = f"[reader]\naws_access_key_id={key['AccessKeyId']}\naws_secret_access_key={key['SecretAccessKey']}"
    no_cloud.delenv("AWS_ACCESS_KEY_ID")
    no_cloud.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    no_cloud.setenv("AWS_PROFILE", "reader")
    with checking_signatures(s3):
        (tmp_path / "credentials").write_text(profile)
        assert Samples(url, files).read() == list(files.values())
        (tmp_path / "credentials").write_text(f"{profile}wrong")
        with pytest.raises(feedline.DataError, match="403 SignatureDoesNotMatch") as caught:
            Samples(url, files)
    assert key["AccessKeyId"] not in str(caught.value) and s3.endpoint not in str(caught.value)


@slow
def test_a_worker_with_remote_and_local_roots(store, s3, tmp_path):
    bucket = s3.put({"set/cat/a.jpg": b"a", "set/dog/b.jpg": b"bb", "set2/cat/a.jpg": b"private"})
    web, shim = store.put({"c.jpg": b"ccc"}), tmp_path / "odd_storage.so"
    source = ROOT / "tests/harness/odd_storage.cpp"
    subprocess.run(["g++", "-w", "-shared", "-fPIC", "-o", shim, source], check=True)
    write(tmp_path, "d.stale")

    def read(*faults, **options):
        service.client.register("set", reader(2, **options))
        store.fail("c.jpg", *faults)
        with service.client.loader("set", ragged=True) as loader:
            return [row.tobytes() for batch in loader for row in batch[0]]

    with Service(f"{bucket}/set") as service:
        service.add_worker("cpu", "--data-root", web, "--data-root", tmp_path, env={"LD_PRELOAD": str(shim)})
        assert read(file_root=".") == [b"a", b"bb"]
        store.fail("c.jpg", None, 503, "reset")
        mixed = ["cat/a.jpg", f"{web}/c.jpg", str(tmp_path / "d.stale"), f"{bucket}/set/dog/b.jpg"]
        assert read(503, "reset", files=mixed) == [b"a", b"ccc", b"d.stale", b"bb"]
        with pytest.raises(feedline.DataError, match="outside the worker's data roots"):
            read(file_root=f"{bucket}/set2")
        with pytest.raises(feedline.DataError, match=r"sample 0 \(http.*c.jpg\): .*access was refused"):
            read(403, files=[f"{web}/c.jpg"])
        assert SECRET not in service.worker.log


@slow
def test_the_benchmark_has_both_rates(no_cloud, data_root):
    brief = ["--batch-size", "8", "--rounds", "1", "--seconds", "0", "--latency", "1"]
    command = [sys.executable, ROOT / "benchmarks/object_store.py", data_root / "train", *brief]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert re.findall(r"^\| (.+?) \| [1-9]", printed, re.MULTILINE) == ["Local files", "S3 with 1 ms of latency"]
    assert re.search(r"answered [1-9][\d,]+ requests", printed)
