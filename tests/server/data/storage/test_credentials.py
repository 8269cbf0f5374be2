"""Services that give out credentials, each stood in for by a FakeStore: refusals, outages and the proxy."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import json

import fsspec.config
import pytest

import feedline
from feedline_server.data.storage.stores import outages
from tests.harness.stores import KEY_ID, SECRET, FakeStore, impatient, no_cloud, store  # noqa: F401
from tests.server.data.storage.forward_proxy import ForwardProxy
from tests.server.ops.readers.files import listing_of

pytestmark = pytest.mark.slow

IDENTITY = "hush-identity"
ROLE = "arn:aws:iam::123456789012:role/reader"
KEYS = {"AccessKeyId": "given", "SecretAccessKey": "hush-key", "Expiration": "2999-01-01T00:00:00Z"}


class Issuer(FakeStore):
    """It gives every request `reply`, a status and a body, once `first` is used up."""

    def __init__(self):
        super().__init__()
        self.first, self.reply = [], None

        def answer(handler):
            handler.rfile.read(int(handler.headers["Content-Length"] or 0))
            self.requests.append((handler.path, handler.client_address[1]))
            status, body = self.first.pop(0) if self.first else self.reply
            handler.command = "GET"
            kind = "application/json" if body.startswith("{") else "text/plain"
            handler.answer(status, body.encode(), {"Metadata-Flavor": "Google", "Content-Type": kind})

        methods = dict.fromkeys(("do_GET", "do_POST", "do_PUT"), answer)
        self.RequestHandlerClass = type("Handler", (self.RequestHandlerClass,), methods)


def from_sts(action):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in (KEYS | {"SessionToken": "hush"}).items())
    return f"<{action}Response><{action}Result><Credentials>{fields}</Credentials></{action}Result></{action}Response>"


def sts_error(code, message):
    return f"<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"


def web_identity(patch, issuer, folder):
    (folder / "token").write_text(IDENTITY)
    patch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(folder / "token"))
    patch.setenv("AWS_ROLE_ARN", ROLE)
    issuer.reply = 200, from_sts("AssumeRoleWithWebIdentity")
    refusal = 400, sts_error("InvalidIdentityToken", f"No provider for {IDENTITY} &amp; its audience.")
    return "s3", refusal, r"STS refused .*\(HTTP 400 InvalidIdentityToken: No provider for … & its audience\)"


def assumed_role(patch, issuer, folder):
    keys = f"aws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}"
    (folder / "config").write_text(f"[default]\nrole_arn={ROLE}\nsource_profile=base\n[profile base]\n{keys}")
    patch.setenv("AWS_CONFIG_FILE", str(folder / "config"))
    issuer.reply = 200, from_sts("AssumeRole")
    refusal = 403, sts_error("AccessDenied", f"{KEY_ID} may not assume {ROLE}\nThe request had hush")
    return "s3", refusal, f"STS refused .*HTTP 403 AccessDenied: … may not assume {ROLE}"


def container(patch, issuer, folder):
    patch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{issuer.endpoint}/keys")
    patch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", IDENTITY)
    patch.setattr("botocore.utils.ContainerMetadataFetcher.RETRY_ATTEMPTS", 1)
    patch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    issuer.reply = 200, json.dumps(KEYS | {"Token": "hush"})
    refusal = 400, json.dumps({"code": "InvalidIdInRequest", "message": f"No {IDENTITY}"})
    return "s3", refusal, "container's credentials endpoint refused .*HTTP 400 InvalidIdInRequest: No …"


def google_identity(patch, issuer, folder):
    (folder / "token").write_text(IDENTITY)
    account = {"type": "external_account", "audience": "pool", "subject_token_type": "jwt"}
    account |= {"token_url": f"{issuer.endpoint}/token", "credential_source": {"file": str(folder / "token")}}
    (folder / "account.json").write_text(json.dumps(account))
    patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(folder / "account.json"))
    patch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    issuer.reply = 200, json.dumps({"access_token": "given", "expires_in": 3600})
    refusal = 400, json.dumps({"error": "invalid_grant", "error_description": f"{IDENTITY} has expired."})
    return "gs", refusal, "Google's token service refused .*HTTP 400 invalid_grant: … has expired"


@pytest.fixture
def issuer(store, no_cloud):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STORAGE_EMULATOR_HOST"):
        no_cloud.delenv(name)
    no_cloud.setitem(fsspec.config.conf, "gs", {"endpoint_url": store.endpoint})
    with Issuer() as server:
        no_cloud.setenv("AWS_ENDPOINT_URL_STS", server.endpoint)
        yield server


def list_with_the_given_credentials(store, scheme):
    assert len(listing_of(store.put({"a.jpg": b"1"}, scheme), file_root=".")) == 1
    assert all("given" in request.headers["Authorization"] for request in store.requests)


every_source = pytest.mark.parametrize("source", [web_identity, assumed_role, container, google_identity])


@every_source
def test_a_refusal_is_given_in_the_services_own_words(store, issuer, no_cloud, tmp_path, source):
    scheme, issuer.reply, message = source(no_cloud, issuer, tmp_path)
    with pytest.raises(feedline.DataError, match=message) as caught:
        listing_of(store.put({"a.jpg": b"1"}, scheme), file_root=".")
    assert "hush" not in str(caught.value) and not store.requests


@every_source
def test_an_outage_is_waited_out(store, issuer, no_cloud, tmp_path, source):
    scheme = source(no_cloud, issuer, tmp_path)[0]
    issuer.first = [(503, "Down"), (500, "")]
    list_with_the_given_credentials(store, scheme)
    issuer.__exit__()
    no_cloud.setattr(outages, "RETRY_SECONDS", 0.1)
    with pytest.raises(feedline.UnavailableError, match="credentials"):
        listing_of(store.put({}, scheme), file_root=".")


@pytest.mark.parametrize("source", [web_identity, google_identity])
def test_a_token_is_exchanged_through_the_proxy(store, issuer, no_cloud, tmp_path, source):
    scheme = source(no_cloud, issuer, tmp_path)[0]
    with ForwardProxy(issuer, ("me", "hush")) as proxy:
        no_cloud.setenv("ALL_PROXY", f"socks5://me:hush@{proxy.address}")
        no_cloud.setenv("NO_PROXY", store.endpoint.removeprefix("http://"))
        list_with_the_given_credentials(store, scheme)
    assert {port for _, port in issuer.requests} == proxy.ports != set()


def instance_role(patch, issuer, folder):
    patch.delenv("AWS_EC2_METADATA_DISABLED")
    patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", issuer.endpoint)
    issuer.first, issuer.reply = [(200, "hush"), (200, "reader")], (200, json.dumps(KEYS | {"Token": "hush"}))
    return ("s3",)


def google_instance(patch, issuer, folder):
    from google.auth import compute_engine

    patch.setattr("google.auth.default", lambda scopes, request: (compute_engine.Credentials(), None))
    patch.setattr(compute_engine._metadata, "_get_metadata_root", lambda *_, **__: f"{issuer.endpoint}/")
    issuer.reply = 200, json.dumps({"email": "a@b", "scopes": [], "access_token": "given", "expires_in": 3600})
    return ("gs",)


@pytest.mark.parametrize("source", [instance_role, container, google_instance])
def test_a_metadata_service_is_asked_directly(store, issuer, no_cloud, tmp_path, source):
    scheme = source(no_cloud, issuer, tmp_path)[0]
    with ForwardProxy(store) as proxy:
        no_cloud.setenv("HTTP_PROXY", proxy.address)
        list_with_the_given_credentials(store, scheme)
    assert issuer.requests and {request.port for request in store.requests} == proxy.ports


@pytest.mark.parametrize(("source", "file"), [(web_identity, "token"), (google_identity, "account.json")])
def test_a_missing_file_is_not_an_outage(store, issuer, no_cloud, tmp_path, source, file):
    scheme = source(no_cloud, issuer, tmp_path)[0]
    (tmp_path / file).unlink()
    with pytest.raises(feedline.DataError, match=r"web identity, cannot be read|CREDENTIALS names is missing"):
        listing_of(store.put({}, scheme), file_root=".")
