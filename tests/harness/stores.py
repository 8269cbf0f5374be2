"""Object stores on 127.0.0.1. Import the fixtures that a module needs, with `no_cloud`, on which the others depend.

`s3` is moto, in a process of its own. `store` is a small server that speaks HTTP, S3 and Cloud Storage, keeps a log of
its requests and fails to order. Each has `put(files)` and `upload(folder)`, which return a URL to use as a data root.
"""

import base64
import collections
import contextlib
import functools
import hashlib
import http.client
import http.server
import itertools
import json
import os
import re
import socket
import ssl
import struct
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

import google_crc32c
import pytest

from feedline_server.data.storage import retries
from feedline_server.data.storage.stores import outages
from tests.harness.service import Daemon

KEY_ID, SECRET = "dummy-key-id", "dummy-secret"
_NOWHERE = "http://127.0.0.1:0"
_SETTINGS = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": _NOWHERE,
    "STORAGE_EMULATOR_HOST": _NOWHERE,
    **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR"), os.devnull),
    # Both google-auth and gcsfs's telemetry may otherwise ask a metadata server.
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "true",
}
_names = (f"bucket-{number}" for number in itertools.count())


@contextlib.contextmanager
def _without_a_cloud():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if re.match(r"AWS_|GOOGLE_|GCE_|GCSFS_|FSSPEC_|(?i:\w+_proxy$)", name):
                patch.delenv(name)
        for name, value in _SETTINGS.items():
            patch.setenv(name, value)
        yield patch


@pytest.fixture
def no_cloud():
    """Dummy credentials, and no way to a real service. Returns a MonkeyPatch."""
    with _without_a_cloud() as patch:
        yield patch


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(outages, "RETRY_SECONDS", 0.1)


class _Filled:
    def upload(self, folder, **options):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return self.put({path.relative_to(folder).as_posix(): path.read_bytes() for path in files}, **options)


class Moto(_Filled):
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.client = self.client_of("s3")

    def client_of(self, service):
        import boto3

        return boto3.Session().client(service, endpoint_url=self.endpoint)

    def put(self, files):
        """Into a new bucket."""
        self.client.create_bucket(Bucket=(bucket := next(_names)))
        for key, content in files.items():
            # Unsigned, which moto accepts, since boto3 would double the time.
            with contextlib.closing(http.client.HTTPConnection(self.endpoint.removeprefix("http://"))) as connection:
                connection.request("PUT", f"/{bucket}/{quote(key)}", content, {"Content-Type": "binary/octet-stream"})
                assert connection.getresponse().status == 200
        return f"s3://{bucket}"


@pytest.fixture(scope="module")
def moto():
    with contextlib.ExitStack() as stack:
        with _without_a_cloud():
            program = [sys.executable, "-m", "moto.server"]
            daemon = stack.enter_context(Daemon("-H", "127.0.0.1", "-p", 0, program=program))
            server = Moto(daemon.wait_for(r"Running on (http://127\.0\.0\.1:\d+)")[1])
        yield server


@pytest.fixture
def s3(moto, no_cloud):
    no_cloud.setenv("AWS_ENDPOINT_URL", moto.endpoint)
    return moto


@pytest.fixture
def store(no_cloud):
    with FakeStore() as server:
        no_cloud.setenv("AWS_ENDPOINT_URL", server.endpoint)
        no_cloud.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        yield server


# Bytes keep their hash, and a shard is asked for many times.
@functools.lru_cache(16)
def etag_of(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def generation_of(content):
    return str(int(etag_of(content)[1:13], 16))


def crc32c_of(content):
    return base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()


Request = collections.namedtuple("Request", "key headers port")


class FakeStore(_Filled, http.server.ThreadingHTTPServer):
    """`faults[key]` yields what happens to each request for a key, or for "?" to each listing.

    A fault is a status, a pair of a status and an S3 code, the name of a method of _Handler, or a function of one.
    """

    request_queue_size = 512
    page_size = 3
    # What its answers say of an object, unless they are Cloud Storage's: a function from the bytes to headers.
    validators = staticmethod(lambda content: {"ETag": etag_of(content)})

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.buckets, self.faults, self.requests, self.sent = {}, {}, [], 0
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def put(self, files, scheme="http"):
        """Into a new bucket, which `objects` then is."""
        self.objects = self.buckets[bucket := next(_names)] = dict(files)
        return f"{self.endpoint}/{bucket}" if scheme == "http" else f"{scheme}://{bucket}"

    def fail(self, key, *faults, forever=False):
        self.faults[key] = itertools.cycle(faults) if forever else iter(faults)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # a client may hang up
            super().handle_error(request, address)

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query))
        google = re.fullmatch(r"/storage/v1/b/([^/]+)/o/?([^/]*)", path)
        self.is_google = bool(google)
        bucket, key = google.groups() if google else path[1:].partition("/")[::2]
        self.key = unquote(key) or ("?" if self.command == "GET" else "")
        self.objects = self.server.buckets.get(bucket)
        self.server.requests.append(Request(self.key, self.headers, self.client_address[1]))
        fault = next(self.server.faults.get(self.key, iter(())), None) or "normal"
        if isinstance(fault, int | tuple):
            return self.refuse(*fault) if isinstance(fault, tuple) else self.refuse(fault)
        return getattr(self, fault)() if isinstance(fault, str) else fault(self)

    do_HEAD = do_GET

    def normal(self):
        if self.objects is None:
            return self.refuse(404, "NoSuchBucket", "The specified bucket does not exist.")
        if self.key in ("", "?"):
            return self.answer(200, self.listing() if self.key else b"")
        if self.key not in self.objects:
            return self.refuse(404, "NoSuchKey")
        return self.part(*self.wanted())

    def wanted(self):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        return first, last + 1

    def part(self, start, end, **options):
        whole = self.objects[self.key]
        if start >= len(whole):
            return self.refuse(416, "InvalidRange")
        stated = f"bytes {start}-{min(end, len(whole)) - 1}/{len(whole)}"
        return self.answer(206, whole[start:end], {"Content-Range": stated} | self.validators(whole), **options)

    def validators(self, content):
        # Cloud Storage gives no hash with a range.
        return {"X-Goog-Generation": generation_of(content)} if self.is_google else self.server.validators(content)

    def listing(self):
        prefix, after = (
            self.query.get("prefix", ""),
            self.query.get("pageToken") or self.query.get("continuation-token"),
        )
        inside = [key[len(prefix) :] for key in self.objects if key.startswith(prefix)]
        names = sorted({prefix + "".join(name.partition("/")[:2]) for name in inside})
        start = int(after or 0)
        page = names[start : (end := start + self.server.page_size)]
        folders = [name for name in page if name.endswith("/") and name != prefix]
        found = {name: self.objects[name] for name in page if name not in folders}
        if self.is_google:
            items = [
                {"name": name, "size": str(len(data)), "generation": generation_of(data), "crc32c": crc32c_of(data)}
                for name, data in found.items()
            ]
            parts = {"items": items, "prefixes": folders, "nextPageToken": end < len(names) and str(end)}
            return json.dumps({name: part for name, part in parts.items() if part}).encode()
        parts = [
            f"<Contents><Key>{escape(name)}</Key><Size>{len(data)}</Size><ETag>{etag_of(data)}</ETag></Contents>"
            for name, data in found.items()
        ]
        parts += [f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>" for name in folders]
        parts += [f"<NextContinuationToken>{end}</NextContinuationToken>"] * (end < len(names))
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()

    def refuse(self, status, code="Failed", message=f"A real store may quote {KEY_ID} here.", headers=None):
        xml = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        body = json.dumps({"error": {"code": status, "message": message}}) if self.is_google else xml
        self.answer(status, body.encode(), headers)

    def answer(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())
        self.close_connection = True

    def stall(self):
        self.server.closing.wait()

    def cut_short(self):
        self.part(*self.wanted(), cut=True)

    def less_than_asked(self):
        start, end = self.wanted()
        self.part(start, (start + end) // 2)

    def from_earlier(self):
        self.part(0, self.wanted()[1])

    def from_later(self):
        start, end = self.wanted()
        self.part(start + 1, end + 1)

    def whole(self):
        self.answer(200, self.objects[self.key])

    def whole_in_chunks(self):
        content = self.objects[self.key]
        chunks = [*(content[at : at + 1000] for at in range(0, len(content), 1000)), b""]
        self.wfile.write(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks))

    def log_message(self, *_):
        pass


def redirect(location, status=302):
    return lambda handler: handler.answer(status, b"Moved", {"Location": location})
