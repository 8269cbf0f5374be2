"""Every request to a store takes the environment's proxy, however that is written."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import pytest

import feedline
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.stores.proxies import proxy_for
from tests.harness.certificates import Authority
from tests.harness.stores import FakeStore, impatient, no_cloud, store  # noqa: F401
from tests.server.data.storage.forward_proxy import ForwardProxy
from tests.server.data.storage.samples import Samples
from tests.server.ops.readers.files import listing_of

slow = pytest.mark.slow
SCHEMES = ["http", pytest.param("s3", marks=slow), pytest.param("gs", marks=slow)]
PASSWORD = "hush@/#?:% \xe9"


def first_sample(url):
    if not url.startswith("http"):
        assert len(listing_of(url, file_root=".")) == 1
    return Samples(url, ["a.jpg"]).read()[0]


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({"HTTP_PROXY": "p:1"}, ""),
        ({"HTTPS_PROXY": " p:1/ "}, "http://p:1"),
        ({"https_proxy": "//p", "HTTPS_PROXY": "q:2", "ALL_PROXY": "r:3"}, "http://p:80"),
        ({"https_proxy": "", "HTTPS_PROXY": " ", "all_proxy": "SOCKS5H://[::1]"}, "socks5h://[::1]:1080"),
        ({"ALL_PROXY": "https://me:a@b/%41%@p"}, "https://me:a%40b%2FA%25@p:443"),
    ],
)
def test_the_variables_are_read_in_either_case(no_cloud, variables, proxy):
    for name, value in variables.items():
        no_cloud.setenv(name, value)
    assert proxy_for("https://store.test") == proxy


@pytest.mark.parametrize(
    ("entries", "exempt", "proxied"),
    [
        ("*", "a.test", None),
        (" ,A.test, .b.test *.c.test", "x.a.test", "xa.test"),
        ("a.test,.b.test", "b.test.", "a.test.org"),
        ("*.c.test", "x.c.test", "test"),
        ("a.test:81", "a.test:81", "a.test"),
        ("10.0.0.0/8,1.2.3.4/99,/,[,:,0.1", "10.9.8.7:9000", "11.0.0.1"),
        ("fd00::/8", "[fd00::5]", "10.0.0.1"),
        ("::1", "[::1]:81", "[::2]"),
        ("[::1]:81", "[0::1]:81", "[::1]"),
        ("", "169.254.169.254", "localhost"),
        ("", "metadata.google.internal", "internal"),
    ],
)
def test_which_hosts_are_exempt(no_cloud, entries, exempt, proxied):
    no_cloud.setenv("HTTP_PROXY", "p:1")
    no_cloud.setenv("NO_PROXY", entries)
    assert not proxy_for(f"http://{exempt}") and (not proxied or proxy_for(f"http://{proxied}"))


@pytest.mark.parametrize("value", ["ftp://me:hush@p", "me:hush", "http://me:hush@", "me:hush@p:99999", "[hush", "\xe9"])
def test_what_is_not_a_proxy_is_refused_without_its_value(no_cloud, value):
    no_cloud.setenv("ALL_PROXY", value)
    with pytest.raises(StoreError, match="ALL_PROXY is not the address of a proxy") as caught:
        proxy_for("http://store.test")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("variable", "kind"), [("HTTP_PROXY", ""), ("all_proxy", "socks5://")])
def test_reads_and_listings_go_through_the_proxy(store, no_cloud, scheme, variable, kind):
    url = store.put({"a.jpg": b"1"}, scheme)
    with ForwardProxy(store, ("me", PASSWORD)) as proxy:
        no_cloud.setenv(variable, f"{kind}me:{PASSWORD}@{proxy.address}")
        no_cloud.setenv("NO_PROXY", "::1,10.0.0.0/8")
        assert first_sample(url) == b"1" and {request.port for request in store.requests} == proxy.ports
        no_cloud.setenv("no_proxy", "127.0.0.0/8")
        proxy.ports.clear()
        assert first_sample(url) == b"1" and not proxy.ports


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("is_tls", [False, True])
def test_a_proxy_that_refuses_or_is_down_is_named(no_cloud, impatient, tmp_path, scheme, is_tls):
    authority = Authority(tmp_path)
    no_cloud.setenv("SSL_CERT_FILE", authority.path)
    with FakeStore(is_tls and authority.issue("store", "127.0.0.1")) as store:
        no_cloud.setenv("AWS_ENDPOINT_URL", store.endpoint)
        no_cloud.setenv("STORAGE_EMULATOR_HOST", store.endpoint)
        url = store.put({"a.jpg": b"1"}, scheme)

        def refusal(address, kind, match):
            no_cloud.setenv("HTTPS_PROXY" if is_tls else "HTTP_PROXY", address)
            with pytest.raises(kind, match=match) as caught:
                listing_of(url, file_root=".", files=["a.jpg"])
            assert "hush" not in str(caught.value)

        with ForwardProxy(store, ("me", PASSWORD)) as proxy:
            no_cloud.setenv("ALL_PROXY", f"me:{PASSWORD}@{proxy.address}")
            assert first_sample(url) == b"1" and proxy.ports
            refusal(f"me:hush@{proxy.address}", feedline.DataError, r"the proxy refused .*407")
        refusal(f"me:hush@{proxy.address}", feedline.UnavailableError, "no connection to the proxy")
        refusal("ftp://me:hush@p", feedline.DataError, "_PROXY is not the address of a proxy")
