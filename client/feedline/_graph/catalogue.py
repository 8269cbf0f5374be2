"""The operators' schemas, as tools/generate_operators.py copied them from the server's declarations."""

import functools
import json
from importlib import resources

from feedline._core.schema import OperatorSchema, Role


@functools.cache
def catalogue() -> dict[str, OperatorSchema]:
    listing = json.loads(resources.files("feedline._graph").joinpath("catalogue.json").read_bytes())
    return {item["name"]: OperatorSchema.from_json(item) for item in listing}


def spelled(op: str) -> str:
    """How messages name an operator, also one that Feedline lacks."""
    return catalogue()[op].spelled if op in catalogue() else f"fn.{op}"


def role_of(op: str) -> Role | None:
    return catalogue()[op].role if op in catalogue() else None
