"""/v1/code: where a client uploads the code of a pipeline that it is about to register. It is the client's own."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from feedline._code.bundle import CODE_PATH, MOST_PIECES, PIECE_BYTES
from feedline._core.settings import PIPELINE_NAME
from feedline.errors import ArgumentError
from feedline_server.control.code_store import CodeStore
from feedline_server.control.fleet import Fleet
from feedline_server.control.refusals import Refusals
from feedline_server.control.routes.limits import read_message
from feedline_server.control.routes.responses import Json
from feedline_server.control.routes.traffic import Traffic
from feedline_server.net.access import Access

_DIGEST = "^[0-9a-f]{64}$"
_MAX_OFFER_BYTES = 128 * MOST_PIECES
_REFUSAL = (
    "this pipeline's Python must be sent to the workers, and {}. Start the service with a token, and its workers with "
    "--allow-code. Or install the code on the workers as a package, and pass --allow-package."
)

Digest = Annotated[str, Path(pattern=_DIGEST)]


class Offer(BaseModel):
    pieces: list[Annotated[str, Field(pattern=_DIGEST)]] = Field(min_length=1, max_length=MOST_PIECES)
    name: str | None = Field(None, pattern=f"^{PIPELINE_NAME}$")


def code_routes(store: CodeStore, fleet: Fleet, access: Access, refused: Refusals, traffic: Traffic) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def require_token() -> None:
        # A worker's own token would not keep anyone from registering here.
        if not access.token:
            raise ArgumentError(_REFUSAL.format("a control plane without a token takes none"))

    def missing(offered: Offer) -> list[str]:
        try:
            require_token()
            if (workers := fleet.live_workers()) and not any(worker.get("allows_code") for worker in workers):
                raise ArgumentError(_REFUSAL.format("none of them takes any"))
        except ArgumentError as error:
            if offered.name:  # its registration ends here
                refused.record(offered.name, error)
            raise
        return store.offer(set(offered.pieces))

    @router.post(CODE_PATH)
    async def offer(request: Request) -> Response:
        return Json({"missing": await run_in_threadpool(missing, await read_message(request, Offer, _MAX_OFFER_BYTES))})

    @router.put(CODE_PATH + "/{digest}", status_code=204)
    async def upload(digest: Digest, request: Request) -> None:
        require_token()
        await traffic.receive(request, PIECE_BYTES, ("code", digest), lambda piece: store.put(digest, piece))

    @router.get("/internal/v1/code/{digest}")
    def download(digest: Digest) -> Response:
        return traffic.answer(("code", digest), store.size(digest), lambda: store.get(digest))

    return router
