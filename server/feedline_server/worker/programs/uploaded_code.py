"""Fetches the code that was uploaded with a version. It stays bytes in this process."""

import hashlib
import socket
import tempfile

from feedline._core.error_codes import OtherCodeError
from feedline._service.rest import ControlPlane
from feedline.errors import StateError
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.graph.document import blaming


def fetch_bundles(control: ControlPlane, graph: CheckedGraph, allows_code: bool) -> None:
    """Give each node that has uploaded code its `bundle`."""
    for op in graph.python_calls:
        if not op.code:
            continue
        with blaming(op.node.label):
            if not allows_code:
                raise OtherCodeError(
                    f"its code was sent with the pipeline, and the worker on {socket.gethostname()} does not run such "
                    "code. Start every worker with --allow-code."
                )
            op.bundle = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            for digest in op.code:
                piece = control.request("GET", f"/internal/v1/code/{digest}").content
                if hashlib.sha256(piece).hexdigest() != digest:
                    raise StateError("its stored code is damaged. Delete the pipeline, and register it again.")
                with open(op.bundle.fileno(), "ab", closefd=False) as file:
                    file.write(piece)
