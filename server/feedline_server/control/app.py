"""The REST application. Every refusal is JSON: {"error": the Python type's name, "detail": the message}."""

import dataclasses

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import feedline
from feedline._core.error_codes import encode_error, http_status
from feedline._core.schema import OperatorSchema
from feedline.errors import ArgumentError, FeedlineError, NotFoundError
from feedline_server.control.db.database import Database, DiskFullError, RegistryAwayError
from feedline_server.control.fleet import Fleet
from feedline_server.control.leases import Leases
from feedline_server.control.loaders import Loader
from feedline_server.control.metrics import ControlMetrics
from feedline_server.control.preview.previewer import Previewer
from feedline_server.control.refusals import Refusals
from feedline_server.control.registrar import Registrar
from feedline_server.control.registry import Registry
from feedline_server.control.routes.code import code_routes
from feedline_server.control.routes.lanes import TooSlowError
from feedline_server.control.routes.page import page_routes
from feedline_server.control.routes.pipelines import pipeline_routes
from feedline_server.control.routes.previews import preview_routes
from feedline_server.control.routes.prune import prune_routes
from feedline_server.control.routes.ranks import rank_routes
from feedline_server.control.routes.responses import Changes, Json
from feedline_server.control.routes.spec import PLAIN_TEXT, LastRefusal, add_security, refusals
from feedline_server.control.routes.suspects import suspect_routes
from feedline_server.control.routes.traffic import Traffic
from feedline_server.control.routes.workers import Worker, worker_routes
from feedline_server.control.samples import SampleDirectory
from feedline_server.net.access import Access
from feedline_server.ops import operators


def create_app(database: Database, fleet: Fleet, access: Access) -> FastAPI:
    registry, changes = Registry(database), Changes(database.shared)
    registrar = Registrar(database, registry)
    directory, refused = SampleDirectory(registry), Refusals(database)
    catalogue = [dataclasses.asdict(cls.schema) for cls in operators().values()]
    traffic = Traffic()
    metrics = ControlMetrics(registry, fleet)

    app = FastAPI(title="Feedline", version=feedline.__version__, docs_url=None, redoc_url=None)
    app.include_router(pipeline_routes(registry, registrar, fleet, directory, refused, changes, traffic))
    app.include_router(prune_routes(database, registry))
    app.include_router(code_routes(registry.code, fleet, access, refused, traffic))
    app.include_router(rank_routes(database, registry, traffic))
    app.include_router(preview_routes(Previewer(registry, fleet, directory, access)))
    app.include_router(worker_routes(registry, registrar, fleet, Leases(database, fleet, registrar), changes, traffic))
    app.include_router(suspect_routes(database))
    app.include_router(page_routes())
    for kind in (FeedlineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/v1/refusals", tags=["pipelines"], response_model=list[LastRefusal], responses=refusals(401, 403, 503))
    def list_refusals() -> Response:
        """The names whose last registration was refused, and why. The latest comes first."""
        return Json(refused.latest())

    @app.get("/v1/workers", tags=["service"], response_model=list[Worker], responses=refusals(401, 403, 503))
    def list_workers() -> Response:
        """The workers that have sent a heartbeat in the last few seconds."""
        return Json(fleet.live_workers())

    @app.get("/v1/loaders", tags=["service"], response_model=list[Loader], responses=refusals(401, 403, 503))
    def list_loaders() -> Response:
        """The loaders that are open and have asked for a batch, with their rates and what limits them."""
        return Json(fleet.live_loaders())

    @app.get("/v1/operators", tags=["service"], response_model=list[OperatorSchema], responses=refusals(401, 403))
    def list_operators() -> Response:
        """Every operator with its inputs, outputs and arguments."""
        return Json(catalogue)

    @app.get("/healthz", tags=["service"])
    async def health() -> Response:
        """The process is up."""
        return Json({"status": "ok"})

    @app.get("/readyz", tags=["service"], responses=refusals(503))
    def readiness() -> Response:
        """The registry can be used. This does not wait for workers, since they join through this service."""
        return Json({"status": "ok", "workers": len(fleet.live_workers())})

    @app.get("/metrics", tags=["service"], response_class=Response, responses=PLAIN_TEXT | refusals(401, 403, 503))
    def export_metrics() -> Response:
        """Pipelines, workers and each loader's figures, for Prometheus."""
        return Response(prometheus_client.generate_latest(metrics), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    add_security(app.openapi(), is_required=bool(access.token))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    status, headers = None, None
    if isinstance(error, RequestValidationError):
        error = ArgumentError("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()))
    elif isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
        route = getattr(request.scope.get("route"), "path", None)
        if status == 405 and (methods := request.app.openapi()["paths"].get(route)):
            # Starlette names only those of the first route with this path.
            headers = {"allow": ", ".join(methods).upper()}
        message = f"{request.method} {request.url.path}: {error.detail}. /docs lists the routes."
        error = NotFoundError(message) if status == 404 else ArgumentError(message)
    elif isinstance(error, DiskFullError):
        status = 507
    elif isinstance(error, RegistryAwayError | TooSlowError):
        headers = {"retry-after": "1"}
    kind, detail = encode_error(error)
    return Json({"error": kind, "detail": detail}, status or http_status(error), headers)
