"""What the OpenAPI spec says of bodies, refusals and tokens.

The models only describe. Routes answer with plain JSON, and the tests hold that against the spec.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from feedline._core.json_formats import PIPELINE_FORMAT
from feedline._core.schema import DEVICES
from feedline._core.settings import MAX_BATCH_SIZE, MAX_QUEUE_DEPTH, QueueDepth
from feedline_server.graph.document import MAX_NODES, MAX_OUTPUTS
from feedline_server.ops import operators

Answers = dict[int | str, dict[str, Any]]

PLAIN_TEXT: Answers = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
_REFUSALS = {
    401: "The service has a token, and the request has none or a wrong one.",
    403: "The token is read-only, a client certificate is missing, or a web page called a service without a token.",
    404: "No such pipeline, version or sample. It may just have been deleted.",
    413: "The request or its graph is past a limit.",
    422: "A parameter, the graph or its data set is refused. The name keeps the version that it had.",
    503: "The database cannot be used for now, or a large request came too slowly. The request may be repeated.",
    507: "The database's disk is full. Nothing was changed.",
}
_EXAMPLE = {
    "batch_size": 64,
    "outputs": ["small", "labels"],
    "nodes": [
        {"op": "readers.file", "args": {"file_root": "train", "random_shuffle": True}, "outputs": ["jpegs", "labels"]},
        {"op": "decoders.image", "inputs": ["jpegs"], "outputs": ["images"]},
        {"op": "resize", "inputs": ["images"], "args": {"size": [224, 224]}, "outputs": ["small"]},
    ],
}


class Refusal(BaseModel):
    error: str = Field(description="The type that the Python client raises.", examples=["ArgumentError"])
    detail: str


class LastRefusal(Refusal, extra="forbid"):
    name: str
    time: str = Field(json_schema_extra={"format": "date-time"})


class Sharding(BaseModel):
    shard_id: int
    num_shards: int
    stick_to_shard: bool


class Input(BaseModel):
    """An external source, whose samples each call sends. What it does not declare is null."""

    name: str
    dtype: str | None
    ndim: int | None
    layout: str | None


class Output(BaseModel):
    """All but the name are null if an input decides them, or a data set that is still being listed."""

    name: str
    dtype: str | None
    layout: str | None
    shape: list[int | None] | None = Field(description="Of one sample, with null for an extent that can differ.")


class Independent(BaseModel):
    readers: list[str] = Field(description="The names of those that are in step with each other.")
    samples: int


class Source(BaseModel):
    name: str | None = Field(description="Of its reader.")
    samples: int
    share: float = Field(description="Of each epoch, from 0 to 1.")


# Other keys are forbidden, so that one added to the answers and not to the spec fails the tests.
class VersionSummary(BaseModel, extra="forbid"):
    name: str
    version: str
    digest: str | None = Field(description="Equal for versions of the same graph, files and code, in any registry.")
    created: str = Field(json_schema_extra={"format": "date-time"})
    status: Literal["ready", "pending", "failed"]
    reason: str | None = Field(description="Why it is pending or has failed.")
    error: str | None = Field(None, description="If it has failed, the type that loaders raise.")
    listed: int | None = Field(None, description="While a worker is listing, the samples found so far.")
    stalled_seconds: int | None = Field(None, description="While a worker is listing, the time since any progress.")
    probe_digest: str | None = Field(None, description="Equal for Python data sets that gave the same few samples.")
    registration: str | None = Field(
        None, description="With user code: the id under which workers load it. Each registration gives a new one."
    )
    samples: int | None = Field(description="In an epoch.")
    sources: list[Source] = Field(description="Of a mix. Indices count through their samples, in this order.")
    independent: list[Independent] = Field(description="Readers that go round on their own. Their indices come last.")
    warnings: list[str]
    batch_size: int
    seed: int
    sharding: Sharding
    inputs: list[Input]
    outputs: list[Output]


class VersionDescription(VersionSummary):
    classes: list[str] = Field(description="In label order.")
    column_classes: dict[str, list[str]] = Field(description="The same for each of a table's text columns.")
    code: dict[str, str] = Field(description="The SHA-256 of each file of its user code.")
    graph: dict[str, Any] | None = None


class VersionWithUse(VersionSummary):
    last_used: str = Field(
        description="When it was last registered or read.", json_schema_extra={"format": "date-time"}
    )
    in_use: bool = Field(description="Now or in the last few minutes, which keeps it from being pruned.")


class Sample(BaseModel):
    index: int
    name: str = Field(description="Its path or key.")
    file: str | None = Field(description="The file that it is part of, such as a tar shard.")
    label: int | None
    source: int | None = Field(None, description="In a mix, its place among the sources.")


def refusals(*statuses: int) -> Answers:
    return {status: {"model": Refusal, "description": _REFUSALS[status]} for status in statuses}


def pipeline_body() -> dict[str, Any]:
    """The JSON form as the service writes it. It also reads some shorthands, such as one value for a list."""
    text = {"type": "string"}
    names = {"type": "array", "items": text, "minItems": 1, "maxItems": MAX_OUTPUTS}
    depth = {"type": "integer", "minimum": 1, "maximum": MAX_QUEUE_DEPTH}
    numbers = {"type": "array", "items": {"type": "number"}}
    node = _object(
        ["op", "outputs"],
        op={"type": "string", "enum": sorted(operators())},
        name=text,
        device={"type": "string", "enum": list(DEVICES)},
        inputs={"type": "array", "items": {"anyOf": [text, {"type": "number"}, numbers]}},
        args={"type": "object", "description": 'As /v1/operators lists them: constants, or {"ref": NAME}.'},
        outputs=names,
        source=text,
    )
    schema = _object(
        ["batch_size", "nodes", "outputs"],
        format={"type": "integer", "minimum": 1, "maximum": PIPELINE_FORMAT},
        batch_size={"type": "integer", "minimum": 1, "maximum": MAX_BATCH_SIZE},
        seed={"type": "integer", "minimum": -1},
        prefetch_queue_depth={"anyOf": [depth, _object(QueueDepth._fields, cpu_size=depth, gpu_size=depth)]},
        outputs=names,
        output_names=names,
        nodes={"type": "array", "items": node, "minItems": 1, "maxItems": MAX_NODES},
    )
    from_dali = {"type": "string", "format": "binary", "description": "What DALI's `Pipeline.serialize` gives."}
    content = {
        "application/json": {"schema": schema, "example": _EXAMPLE},
        "application/octet-stream": {"schema": from_dali},
    }
    return {"required": True, "content": content}


def add_security(spec: dict[str, Any], is_required: bool) -> None:
    """The token is checked before the routes, so FastAPI knows nothing of it. Routes that can answer 401 take it."""
    description = "The service's --token, or its read-only token for GET. A service without one asks for none."
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer", "description": description}}
    for path in spec["paths"].values():
        for operation in path.values():
            if "401" in operation["responses"]:
                operation["security"] = [{"token": []}] if is_required else [{"token": []}, {}]
            elif is_required:
                operation["security"] = []


def _object(required: Iterable[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
