"""Serves the web page's own files, and /docs. They are the same on every service: both fetch their data from it."""

from importlib import resources
from pathlib import Path

import fastapi_swagger.resources
from fastapi import APIRouter, HTTPException, Response

_FOLDER = Path(__file__).parents[1] / "page"
# Not from `mimetypes`, whose answers depend on the machine: a browser runs a module only under the right type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
# With these the browser refuses to parse any string as markup, so no name can become some by mistake.
_NO_MARKUP = ("require-trusted-types-for 'script'", "trusted-types 'none'")
_PAGE_POLICY = (*_POLICY, "img-src 'self' data:", *_NO_MARKUP)
# Swagger UI renders the spec's Markdown, and shows an answer that is a picture from a blob.
_DOCS_POLICY = (*_POLICY, "img-src 'self' data: blob:")
_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Or an upgrade could leave a browser with modules of two releases.
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # Read beforehand, so that a request only picks a key and never names a path on the disk.
    files = {str(path.relative_to(_FOLDER)): path.read_bytes() for path in _FOLDER.rglob("*") if path.suffix in _TYPES}
    for name in ("swagger-ui-bundle.js", "swagger-ui.css"):
        files[f"docs/{name}"] = (resources.files(fastapi_swagger.resources) / name).read_bytes()

    def served(name: str, policy: tuple[str, ...]) -> Response:
        headers = _HEADERS | {"content-security-policy": "; ".join(policy)}
        return Response(files[name], media_type=_TYPES[Path(name).suffix], headers=headers)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return served("index.html", _PAGE_POLICY)

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs() -> Response:
        return served("docs/index.html", _DOCS_POLICY)

    @router.api_route("/page/{name:path}", methods=["GET", "HEAD"])
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return served(name, _PAGE_POLICY)

    return router
