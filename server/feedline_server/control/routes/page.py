"""Serves the web page's own files. They are the same on every service: the page fetches its data from /v1."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_FOLDER = Path(__file__).parents[1] / "page"
# Not from `mimetypes`, whose answers depend on the machine: a browser runs a module only under the right type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these the browser refuses to parse any string as markup, so no name can become some by mistake.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Or an upgrade could leave a browser with modules of two releases.
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # Read beforehand, so that a request only picks a key and never names a path on the disk.
    files = {str(path.relative_to(_FOLDER)): path.read_bytes() for path in _FOLDER.rglob("*") if path.suffix in _TYPES}

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return await page_file("index.html")

    @router.api_route("/page/{name:path}", methods=["GET", "HEAD"])
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_TYPES[Path(name).suffix], headers=_HEADERS)

    return router
