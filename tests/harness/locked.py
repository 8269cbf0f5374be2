"""A small data set, with the tokens and certificates to serve it behind."""

import ssl

import httpx

import feedline
from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from tests.harness.certificates import Authority, variables
from tests.harness.service import Daemon

TOKEN, READ_TOKEN, WRONG_TOKEN = "owner-4f1c9a7e", "reader-b83d20c6", "wrong-77e05d1b"
FILES = [f"sample {number}".encode() for number in range(6)]
GRAPH = {
    "batch_size": 2,
    "outputs": ["bytes"],
    "nodes": [{"op": "readers.file", "args": {"file_root": "."}, "outputs": ["bytes", "labels"]}],
}
# Longer than a test may take, so a refusal that waited for the timeout would fail it.
NEVER = 100_000


def read(client, **options):
    with client.loader("files", **options) as loader:
        return [row.tobytes() for batch in loader for row in batch[0]]


class Locked:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.data.mkdir()
        for number, content in enumerate(FILES):
            (self.data / f"{number}.jpg").write_bytes(content)
        self.authority, self.stranger = Authority(folder / "ours"), Authority(folder / "theirs")
        # Its first name is not the address that anyone calls, as with a certificate that a fleet shares.
        self.server = self.authority.for_server("server", "*.feedline.test", "127.0.0.1")
        self.tls = {"ca_cert": self.authority.path, **self.authority.for_client()}
        self.url = None

    def serve(self, *arguments, **settings):
        settings |= {"port": 0, "device": "cpu", "data_root": self.data, "state_dir": self.folder}
        return Daemon("serve", *arguments, env=variables(**settings))

    def connect(self, token=TOKEN, **changes):
        return feedline.connect(self.url, token=token, timeout=NEVER, **self.tls | changes)

    def worker(self, *arguments, **settings):
        settings = {"control": self.url, "data_root": self.data, "token": TOKEN, **self.tls} | settings
        return Daemon("worker", "--device", "cpu", *arguments, env=variables(**settings))

    def channel(self, **changes):
        (worker,) = self.connect().workers()
        return Endpoint(worker["address"], worker["tls_name"], Credentials(**self.tls | changes)).channel()

    def http(self, token=None, certified=True):
        context = ssl.create_default_context(cafile=self.authority.path)
        if certified:
            context.load_cert_chain(self.tls["client_cert"], self.tls["client_key"])
        headers = {"authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, verify=context, headers=headers, trust_env=False, timeout=60)
