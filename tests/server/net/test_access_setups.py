"""Ways to set tokens and certificates up, and what each mistake leads to."""

import contextlib
import datetime
import logging
import re
import socket
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

import feedline
from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from feedline._service.rest import ControlPlane
from feedline_server.control.server import ControlServer
from feedline_server.net.access import Access
from feedline_server.net.addresses import listen
from feedline_server.net.tls import ServerTls
from tests.harness.certificates import variables
from tests.harness.locked import FILES, GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN, Locked, read
from tests.harness.service import Daemon, feedline_says
from tests.support import ROOT

LAST_YEAR = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=365)


@pytest.fixture
def site(tmp_path):
    return Locked(tmp_path)


@contextlib.contextmanager
def control_plane(site, **settings):
    server = ControlServer(site.folder, "127.0.0.1", 0, Access(**settings))
    site.url = server.url
    try:
        yield server
    finally:
        server.stop()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
def test_the_network_needs_a_token_or_insecure(host):
    for access in (Access(), Access(tls_cert="server.pem", client_ca="ca.pem")):
        with pytest.raises(feedline.ArgumentError, match=r"without a token.*--insecure"):
            listen(host, 0, access)


@pytest.mark.parametrize(
    ("host", "settings", "warning"),
    [
        ("localhost", {}, None),
        ("0.0.0.0", {"insecure": True}, "without authentication"),
        ("0.0.0.0", {"token": TOKEN}, "without TLS"),
        ("0.0.0.0", {"token": TOKEN, "tls_cert": "server.pem"}, None),
    ],
)
def test_what_listening_warns_of(caplog, host, settings, warning):
    with caplog.at_level(logging.WARNING):
        listen(host, 0, Access(**settings)).close()
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "control", "worker"])
def test_no_daemon_serves_the_network_unasked(site, command):
    settings = variables(port=0, state_dir=site.folder, data_root=site.data, token="")
    assert "pass --insecure" in feedline_says(command, "--host", "0.0.0.0", status=1, **settings)


@pytest.mark.slow
def test_insecure_reaches_the_workers_of_serve(site):
    with site.serve("--host", "0.0.0.0", "--insecure") as daemon:
        url = daemon.wait_for(r"serving at (\S+);")[1]
        assert len(feedline.connect(url).workers()) == 1
        assert daemon.log.count("without authentication") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"read_token": READ_TOKEN}, "needs --token"),
        ({"token": TOKEN, "read_token": TOKEN}, "would allow everything"),
        ({"tls_key": "server.key"}, "--tls-key needs --tls-cert"),
        ({"client_ca": "ca.pem"}, "--client-ca needs --tls-cert"),
    ],
)
def test_flags_that_would_protect_less_than_they_seem_to(settings, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        Access(**settings)


def test_a_certificate_that_cannot_work_stops_the_daemon(site):
    authority, good = site.authority, site.server
    key = serialization.load_pem_private_key(Path(good["tls_key"]).read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (site.folder / "asks.key").write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"word")))
    for settings, message in (
        (good | {"tls_cert": str(site.folder / "gone.pem")}, "cannot read the certificate .*gone.pem"),
        (good | {"tls_key": None}, "server.pem holds no private key"),
        (good | {"tls_key": site.tls["client_key"]}, "do not belong together"),
        (good | {"tls_key": str(site.folder / "asks.key")}, "has a passphrase"),
        (good | {"client_ca": good["tls_key"]}, "server.key holds no certificate"),
        (authority.for_server("old", not_after=LAST_YEAR), "old.pem: certificate has expired"),
        (authority.for_server("nameless", "someone@feedline.test"), "names no host"),
    ):
        with pytest.raises(feedline.ArgumentError, match=message):
            ServerTls(Access(**settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": f"{TOKEN} {TOKEN}"}, "without spaces"),
        ({"token": f"{TOKEN}\r\nhost: other"}, "without spaces"),
        ({"token": TOKEN.encode()}, "must be a str"),
        ({"url": f"https://me:{TOKEN}@127.0.0.1:1"}, "cannot hold a user or a password"),
        ({"client_cert": f"-----BEGIN PRIVATE KEY-----\n{TOKEN}"}, "not its contents"),
        ({"client_key": "client.key"}, "without its certificate"),
        ({"url": "https://127.0.0.1:1", "ca_cert": "gone.pem"}, "cannot read the certificate .*gone.pem"),
    ],
)
def test_bad_credentials_are_refused_and_not_quoted(options, message):
    with pytest.raises(feedline.ArgumentError, match=message) as caught:
        feedline.connect(**options)
    assert TOKEN not in str(caught.value)


def test_https_never_falls_back(site):
    with control_plane(site, token=TOKEN), pytest.raises(feedline.AccessError, match="does not speak TLS"):
        feedline.connect(site.url.replace("http", "https"), token=TOKEN).pipelines()


def test_only_an_https_control_plane_rules_out_plain_workers():
    plain, secure = (ControlPlane(f"{scheme}://127.0.0.1:1", 1, Credentials(TOKEN)) for scheme in ("http", "https"))
    assert Endpoint("127.0.0.1:2", None, plain.credentials).metadata == [("authorization", f"Bearer {TOKEN}")]
    with pytest.raises(feedline.AccessError, match="nothing was sent"):
        Endpoint("127.0.0.1:2", None, secure.credentials)


@pytest.mark.slow
def test_a_token_never_goes_to_a_worker_without_tls(site):
    with control_plane(site, token=TOKEN, **site.server), socket.create_server(("127.0.0.1", 0)) as wiretap:
        with site.worker("--advertise", f"127.0.0.1:{wiretap.getsockname()[1]}"):
            site.connect().register("files", GRAPH)
            for helper in (False, True):
                with pytest.raises(feedline.AccessError, match="nothing was sent"):
                    read(site.connect(), helper=helper)
        wiretap.setblocking(False)
        with pytest.raises(BlockingIOError):
            wiretap.accept()


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["another authority", "no read token"])
def test_a_worker_that_is_set_up_differently_is_named_at_once(site, mistake):
    settings, message = {
        "another authority": (site.stranger.for_server() | {"read_token": READ_TOKEN}, "worker at .* is not trusted"),
        "no read token": (site.server, "the worker does not accept this token"),
    }[mistake]
    with control_plane(site, token=TOKEN, read_token=READ_TOKEN, **site.server), site.worker(**settings):
        site.connect().register("files", GRAPH)
        with pytest.raises(feedline.AccessError, match=message):
            read(site.connect(READ_TOKEN))


@pytest.mark.slow
def test_a_worker_that_starts_first_still_says_that_its_token_is_refused(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    site.url = f"http://127.0.0.1:{port}"
    with site.worker(token=WRONG_TOKEN) as worker:
        worker.wait_for("cannot reach")
        with Daemon("control", env=variables(port=port, state_dir=site.folder, token=TOKEN)):
            worker.wait_for("does not accept this token")
            assert site.connect().workers() == [] and WRONG_TOKEN not in worker.log


@pytest.mark.slow
def test_tokens_without_tls(site):
    with site.serve(token=TOKEN, read_token=READ_TOKEN) as daemon:
        url = daemon.wait_for(r"serving at (http://\S+);")[1]
        feedline.connect(url, token=TOKEN).register("files", GRAPH)
        for transport in ("tcp", "grpc"):
            assert read(feedline.connect(url, token=READ_TOKEN), transport=transport) == FILES
        with pytest.raises(feedline.AccessError):
            feedline.connect(url).workers()


@pytest.mark.slow
def test_a_chain_and_its_key_in_one_file_as_windows_saves_it(site):
    def as_saved(name, *parts):
        text = "".join(f"Bag Attributes: caf\xe9\n{Path(part).read_text()}" for part in parts)
        (site.folder / name).write_text(text, "utf-8-sig", newline="\r\n")
        return site.folder / name

    server = as_saved("server.pem", *site.authority.intermediate().for_server().values())
    site.tls = {
        "ca_cert": as_saved("bundle.pem", site.stranger.path, site.authority.path),
        "client_cert": as_saved("client.pem", site.tls["client_key"], site.tls["client_cert"]),
    }
    with site.serve(token=TOKEN, tls_cert=server, client_ca=site.tls["ca_cert"]) as daemon:
        site.url = daemon.wait_for(r"serving at (\S+);")[1]
        site.connect().register("files", GRAPH)
        for transport in ("tcp", "grpc"):
            assert read(site.connect(), transport=transport) == FILES


@pytest.mark.slow
def test_serve_with_another_authority_for_its_clients(site):
    settings = {"token": TOKEN, "client_ca": site.stranger.path, **site.server}
    with site.serve(**settings) as daemon:
        assert daemon.process.wait() == 1 and "own workers could not join" in daemon.log
    site.tls |= site.stranger.for_client()
    with site.serve(**settings, **site.tls) as daemon:
        site.url = daemon.wait_for(r"serving at (\S+);")[1]
        site.connect().register("files", GRAPH)
        assert read(site.connect()) == FILES


@pytest.mark.slow
def test_the_certificate_that_the_manual_makes(site):
    (command,) = re.findall(r"^openssl req (?:.*\\\n)*.*", (ROOT / "docs/operations/security.md").read_text(), re.M)
    subprocess.run(command, shell=True, check=True, cwd=site.folder)
    site.tls = {"ca_cert": site.folder / "feedline.pem"}
    with site.serve(token=TOKEN, tls_cert=site.tls["ca_cert"], tls_key=site.folder / "feedline.key") as daemon:
        site.url = daemon.wait_for(r"serving at (\S+);")[1]
        site.connect().register("files", GRAPH)
        for transport in ("tcp", "grpc"):
            assert read(site.connect(), transport=transport) == FILES
