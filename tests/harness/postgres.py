"""A PostgreSQL server of the tests' own, on loopback."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

# With each character that a URL must escape.
PASSWORD = "open@sesame/?%"


def _programs():
    """Debian keeps the server's programs off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    assert initdb, "These tests need PostgreSQL's initdb on the PATH. On Debian: apt-get install postgresql"
    return Path(initdb).resolve().parent


class Postgres(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.programs, self._numbers = _programs(), itertools.count()
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        self._run("initdb", "--username=owner", "--pwfile=password", "--auth=scram-sha-256", "--no-locale", "--no-sync")
        # Bound but never listening, so that nothing else takes the port while the server is down.
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self.port = reservation.getsockname()[1]
        self.start()
        self.callback(self.crash)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    @contextlib.contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def paused(self):
        server = psutil.Process(int((self._folder / "data" / "postmaster.pid").read_text().split()[0]))
        with contextlib.ExitStack() as stack:
            server.suspend()
            stack.callback(server.resume)
            # A stopped parent reaps none of them, so each is still there to be resumed.
            for child in server.children():
                child.suspend()
                stack.callback(child.resume)
            yield

    def crash(self):
        """Stop without a checkpoint, so that the next start has only the write-ahead log to go by."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self, encoding="UTF8"):
        """Return its URL."""
        name = f"registry{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://owner:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        command = [self.programs / program, "--pgdata=data", *arguments]
        if self._user:
            # Not subprocess's user=, which forks in full. gRPC then starts threads in the child, and they can abort it.
            command = ["setpriv", f"--reuid={self._user}", *command]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
