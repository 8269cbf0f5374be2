"""The public surface: names with their parameters, commands with their flags, routes, and the proto's fields.

`python -m tests.surface` adds today's to the record, from which nothing that the docs showed is ever taken.
"""

import enum
import importlib
import inspect
import pkgutil

import httpx
import typer.main

import feedline
from feedline.v1 import worker_pb2
from feedline_server.cli.app import build_app
from tests.harness.service import Service
from tests.support import DATA

RECORD = DATA / "surface.txt"
# A program gets these from Feedline and never makes one, so their constructors are private.
NOT_CONSTRUCTED = {"BadSample", "Batch", "Client", "DataNode", "Feature", "Loader", "Runner", "TensorList"}


def recorded():
    lines = (line.split() for line in RECORD.read_text().splitlines())
    return {name: set(parts) for name, *parts in lines}


def current():
    """Each thing's name, and the parts of it that a program may rely on."""
    return {name: set(parts) for source in (_python, _commands, _routes, _proto) for name, parts in source()}


def _python():
    found = (module.name for module in pkgutil.walk_packages(feedline.__path__, "feedline."))
    for path in ("feedline", *(name for name in found if "._" not in name and ".v1" not in name)):
        module = importlib.import_module(path)
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == path]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            yield from _members(f"{path}.{name}", getattr(module, name))


def _members(name, value):
    if isinstance(value, enum.EnumType):
        yield name, value.__members__
        return
    if inspect.isclass(value) and value.__name__ in NOT_CONSTRUCTED:
        yield name, getattr(value, "__match_args__", ())  # a record's fields
    else:
        yield name, _parameters(value.__init__ if inspect.isclass(value) else value)
    for owner in value.__mro__ if inspect.isclass(value) else ():
        for member in vars(owner) if owner.__module__.startswith("feedline") else ():
            if not member.startswith("_"):
                yield f"{name}.{member}", _parameters(getattr(value, member))


def _parameters(value):
    """A parameter is there by its name, and by its place if it has one."""
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return
    for place, each in enumerate(inspect.signature(value).parameters.values()):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield each.name
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{place}:{each.name}"


def _commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        shown = [each for each in command.params if not getattr(each, "hidden", False)]
        yield f"command:{name}", [word for each in shown for word in (*each.opts, each.envvar) if word]


def _routes():
    with Service(None) as service:
        spec = httpx.get(f"{service.url}/openapi.json", trust_env=False, timeout=60).json()
    for path, methods in spec["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()}:{path}", [each["name"] for each in route.get("parameters", [])]
    for name, schema in spec["components"]["schemas"].items():
        yield f"json:{name}", schema.get("properties", [])


def _proto():
    file = worker_pb2.DESCRIPTOR
    for message in file.message_types_by_name.values():
        yield f"proto:{message.name}", [f"{field.name}={field.number}:{field.type}" for field in message.fields]
    for choice in file.enum_types_by_name.values():
        yield f"proto:{choice.name}", [f"{value.name}={value.number}" for value in choice.values]
    for service in file.services_by_name.values():
        yield f"proto:{service.name}", service.methods_by_name


if __name__ == "__main__":
    surface = recorded()
    for name, parts in current().items():
        surface.setdefault(name, set()).update(parts)
    RECORD.write_text("".join(" ".join([name, *sorted(surface[name])]) + "\n" for name in sorted(surface)))
