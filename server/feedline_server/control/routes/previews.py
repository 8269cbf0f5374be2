"""Pictures of a pipeline's samples."""

import asyncio
import base64
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from feedline._client import PREVIEW_SECONDS
from feedline._core.deadline import Deadline
from feedline.errors import UnavailableError
from feedline_server.control.preview.lettering import as_unicode
from feedline_server.control.preview.previewer import Preview, Previewer, Wanted
from feedline_server.control.preview.samples import too_late
from feedline_server.control.preview.sheet import Picture, Tile, as_png
from feedline_server.control.routes.pipelines import Name, Version
from feedline_server.control.routes.responses import Json
from feedline_server.control.routes.spec import Answers, Refusal, refusals

_MOST_TILES = 64
# Each takes a thread of the pool that heartbeats use too, and memory for one sample. Those that wait take neither.
_MOST_AT_ONCE = 2
_MOST_WAITING = 32
_HEADERS = {"cache-control": "no-store"}

_REFUSALS: Answers = refusals(401, 403, 404) | {
    status: {"model": Refusal, "description": description}
    for status, description in {
        409: "The data set is still being listed.",
        413: "A sample or a batch is too large, for a preview or for the worker.",
        422: "A parameter is refused, the version has failed or takes inputs, or no sample is good.",
        503: "No worker answered in time, too many previews are waiting, or the database cannot be used for now.",
    }.items()
}
_PICTURE: Answers = {200: {"content": {"image/png": {"schema": {"type": "string", "format": "binary"}}}}}


class PreviewTag(BaseModel, extra="forbid"):
    """A box's name and its top left corner, or a frame's and its bottom left one, in pixels of the tile's picture."""

    name: str
    colour: str = Field(examples=["#ff4040"])
    x: int
    y: int


class PreviewParts(BaseModel, extra="forbid"):
    """A tile with its picture and its text apart, for a caller that has better fonts."""

    png: str | None = Field(description="The picture without any letters, in base64.")
    tags: list[PreviewTag]
    lines: list[str] = Field(description="What stands in the place of a picture.")
    bad: bool = Field(description="Whether it is a bad sample.")


class PreviewTile(BaseModel, extra="forbid"):
    """One sample. The place is that of its picture, without the caption below, in pixels from the top left."""

    index: int = Field(description="In the data set. Without one, the position.")
    source: int | None = Field(None, description="In a mix, its place among the sources.")
    name: str | None = Field(description="Its path or key.")
    label: str | None = Field(description="With class names, where there are any. For a bad sample, the reason.")
    note: str | None = Field(None, description="If a strip leaves frames out.", examples=["8 of 16 frames"])
    x: int
    y: int
    width: int
    height: int
    parts: PreviewParts | None = None


class PreviewDescription(BaseModel, extra="forbid"):
    version: str
    width: int
    height: int
    png: str = Field(description="The bytes of preview.png, in base64.")
    tiles: list[PreviewTile]


async def _wanted(
    name: Name,
    version: Version = None,
    count: Annotated[int, Query(ge=1, le=_MOST_TILES, description="How many samples, if the epoch has them.")] = 16,
    start: Annotated[int, Query(ge=0, le=2**61, description="The first one's position in the epoch.")] = 0,
    epoch: Annotated[int, Query(ge=0, le=2**61)] = 0,
    seed: Annotated[int | None, Query(ge=0, lt=2**64, description="In place of the pipeline's.")] = None,
) -> Wanted:
    return Wanted(name, version, count, start, epoch, seed)


class _Queue:
    """Previews take turns. Only the event loop's thread uses this."""

    def __init__(self, previewer: Previewer) -> None:
        self._previewer = previewer
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)
        self._present = 0

    async def make(self, wanted: Wanted, request: Request) -> Preview:
        if self._present >= _MOST_AT_ONCE + _MOST_WAITING:
            raise UnavailableError(f"{_MOST_WAITING} previews are already waiting for their turn. Try again later.")
        deadline = Deadline(PREVIEW_SECONDS)
        self._present += 1
        try:
            # Those in front have earlier deadlines, so the turn comes before this one's.
            async with self._turns:
                if not deadline.left or await request.is_disconnected():
                    raise too_late(deadline)
                return await run_in_threadpool(self._previewer.make, wanted, deadline)
        finally:
            self._present -= 1


def preview_routes(previewer: Previewer) -> APIRouter:
    router = APIRouter(prefix="/v1/pipelines", tags=["pipelines"], responses=_REFUSALS)
    queue = _Queue(previewer)

    @router.get("/{name}/preview.png", response_class=Response, responses=_PICTURE)
    async def draw_preview(wanted: Annotated[Wanted, Depends(_wanted)], request: Request) -> Response:
        """A grid of the augmented samples that a trainer gets at these positions, with their labels and names."""
        preview = await queue.make(wanted, request)
        return Response(preview.sheet.png, headers=_HEADERS, media_type="image/png")

    @router.get("/{name}/preview", response_model=PreviewDescription)
    async def describe_preview(
        wanted: Annotated[Wanted, Depends(_wanted)],
        request: Request,
        parts: Annotated[bool, Query(description="Also give each tile's picture and text apart.")] = False,
    ) -> Response:
        """The same picture, with each sample's name, label and place in it."""
        return await run_in_threadpool(_described, await queue.make(wanted, request), parts)

    return router


def _described(preview: Preview, with_parts: bool) -> Response:
    sheet = preview.sheet
    tiles = [
        {"index": tile.index, "name": tile.name, "label": tile.depiction.label, **place._asdict()}
        | ({} if tile.source is None else {"source": tile.source})
        | ({"note": tile.depiction.note} if tile.depiction.note else {})
        | ({"parts": _parts(tile, picture)} if with_parts else {})
        for tile, place, picture in zip(preview.tiles, sheet.places, sheet.pictures, strict=True)
    ]
    grid = {"width": sheet.width, "height": sheet.height, "png": base64.b64encode(sheet.png).decode()}
    return Json({"version": preview.version, **grid, "tiles": tiles}, headers=_HEADERS)


def _parts(tile: Tile, picture: Picture | None) -> dict[str, Any]:
    return {
        "png": base64.b64encode(as_png(picture.image)).decode() if picture else None,
        "tags": [
            tag._asdict() | {"name": as_unicode(tag.name), "colour": f"#{bytes(tag.colour).hex()}"}
            for tag in (picture.tags if picture else ())
        ],
        "lines": [as_unicode(line) for line in ([tile.fault] if tile.fault else tile.depiction.lines)],
        "bad": bool(tile.fault),
    }
