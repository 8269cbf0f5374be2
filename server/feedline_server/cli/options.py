"""Flags that several commands share. Every flag can also be set as a FEEDLINE_* variable."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def flag(name: str, help: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"FEEDLINE_{name.upper().replace('-', '_')}", help=help, **options)


def size_flag(name: str, help: str) -> Any:
    return flag(name, help, metavar="SIZE", parser=_bytes_in)


def flag_group(name: str, build: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags that `build` takes. It gets what `build` makes of them as its argument `name`."""
    added = inspect.signature(build).parameters

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            group = build(**{key: values.pop(key) for key in added})
            command(**values, **{name: group})

        kept = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*kept, *added.values())]
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _bytes_in(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValueError:
        raise typer.BadParameter(f"{size!r} is not a size such as 500MB or 20GiB.") from None


def _data_roots(context: typer.Context, roots: list[str]) -> list[str]:
    """Colons separate the variable's roots, as in PATH, but for those that belong to a URL's scheme, host or port."""
    source = context.get_parameter_source("data_root")
    if source and source.name == "ENVIRONMENT":
        url_start = r"\w+://(?:[^/@]*@)?(?:\[[^]]*\]|[^/:]*)(?::[0-9]+(?![^/:]))?"
        roots = re.findall(rf"{url_start}[^:]*|[^:]+", os.environ["FEEDLINE_DATA_ROOT"])
    if not roots:  # which would allow everything
        raise typer.BadParameter("it names no folder or URL.")
    return roots


DEFAULT_STATE_DIR = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "feedline"

Control = Annotated[str, flag("control", "The control plane's address.", metavar="URL")]
Host = Annotated[str, flag("host", "The address to listen on.")]
Port = Annotated[int, flag("port", "The port to listen on; 0 takes a free one.", min=0, max=65535)]
StateDir = Annotated[Path, flag("state-dir", "Where registrations are kept.", metavar="DIR")]
Device = Annotated[
    Literal["auto", "cpu", "gpu"], flag("device", "auto takes a GPU if there is one. gpu never falls back.")
]
DataRoots = Annotated[
    list[str],
    flag(
        "data-root",
        "A folder, or a URL with s3://, gs://, http:// or https://, that pipelines may read. Repeat for more; "
        "relative paths start at the first.",
        metavar="DIR|URL",
        callback=_data_roots,
    ),
]
DatabaseUrl = Annotated[
    str | None,
    flag("database-url", "Keep registrations in PostgreSQL instead, where replicas can share them.", metavar="URL"),
]
