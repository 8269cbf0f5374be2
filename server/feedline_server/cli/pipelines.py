"""`register` and `list`."""

import inspect
import json
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import feedline
from feedline._core.schema import suggestion
from feedline._graph.serialized import load_pipeline_json
from feedline.errors import ArgumentError, FeedlineError
from feedline_server.cli.access_options import connected_client
from feedline_server.cli.options import flag, flag_group


@flag_group("client", connected_client)
def register(
    client: feedline.Client,
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAME]",
            help="What loaders will ask for. The default is the file's name, or MODEL for Triton's MODEL/1/dali.py.",
        ),
    ],
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE.json|FILE.pb|FILE.py[:FUNCTION]",
            help="The pipeline's JSON form, what DALI's serialize() wrote, or a function that returns a Pipeline when "
            "called without arguments. The default is the one with @autoserialize.",
        ),
    ] = None,
    refresh: Annotated[bool | None, flag("refresh", "List the data set again, which is the default.")] = None,
    no_refresh: Annotated[bool, flag("no-refresh", "Keep the listing that is stored for this graph.")] = False,
) -> None:
    """Register a pipeline, and wait until it is ready."""
    if source is None:
        name, source = _name_for(name), name
    found = register_with_progress(client, name, _load(source), refresh is not False and not no_refresh)
    print(f"{name} is ready as version {found['version']}: {count_samples(found)}")
    for output in found["outputs"]:
        if output["dtype"] is None:
            print(f"  {output['name']}: depends on the inputs")
            continue
        shape = ", ".join("?" if extent is None else str(extent) for extent in output["shape"])
        print(f"  {output['name']}: {output['dtype']} [{shape}] {output['layout']}".rstrip())


@flag_group("client", connected_client)
def list_pipelines(
    client: feedline.Client,
    as_json: Annotated[bool, flag("json", "Print the descriptions as JSON.")] = False,
) -> None:
    """Show the registered pipelines and the workers."""
    pipelines, workers = client.pipelines(), client.workers()
    if as_json:
        print(json.dumps({"pipelines": pipelines, "workers": workers}, indent=1))
        return
    columns = {"PIPELINE": "name", "VERSION": "version", "STATUS": "status", "SAMPLES": "samples", "NOTE": "reason"}
    print_table(columns, pipelines, "No pipelines. Add one with `feedline register`.")
    print()
    columns = {"WORKER": "address", "DEVICE": "device", "THREADS": "threads", "LOADERS": "loaders"}
    print_table(columns, workers, "No workers. Start one with `feedline worker`.")


def register_with_progress(client: feedline.Client, name: str, pipeline: Any, refresh: bool = True) -> dict[str, Any]:
    console = Console(stderr=True)
    with (
        console.status("Waiting for a worker to list the data set") as status,
        warnings.catch_warnings(action="ignore"),
    ):

        def show(listed: int) -> None:
            line = f"Listing the data set: {listed:,} samples so far"
            if console.is_terminal:
                status.update(line)
            else:
                console.print(line)

        found = client.register(name, pipeline, refresh=refresh, progress=show)
    for warning in found["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    return found


def count_samples(description: dict[str, Any]) -> str:
    if inputs := description.get("inputs"):
        return f"takes {', '.join(each['name'] for each in inputs)}"
    if description["samples"] is None:
        return "an endless stream"
    classes, sources = len(description["classes"]), len(description.get("sources", ()))
    mixed = f" an epoch from {sources:,} sources" if sources > 1 else ""
    return f"{description['samples']:,} samples{mixed}" + (f" in {classes:,} classes" if classes > 1 else "")


def print_table(columns: dict[str, str], rows: list[dict[str, Any]], if_empty: str) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*("" if row[key] is None else str(row[key]) for key in columns.values()))
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)
    console.print(table if rows else if_empty)


def _file_and_function(source: str) -> tuple[Path, str | None]:
    script, colon, function = source.rpartition(":")
    return (Path(script), function) if colon and script.endswith(".py") else (Path(source), None)


def _name_for(source: str) -> str:
    path = _file_and_function(source)[0].absolute()
    if not path.suffix and not path.is_file():
        raise ArgumentError(f"say which file has the pipeline, as in `feedline register {source} train.py`.")
    return path.parent.parent.name if path.name == "dali.py" and path.parent.name.isdigit() else path.stem


def _load(source: str) -> Any:
    path, function = _file_and_function(source)
    try:
        text = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}.") from None
    if path.suffix == ".py":
        return _call(path, function)
    try:
        return load_pipeline_json(text)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _marked(path: Path, names: dict[str, Any]) -> str:
    functions = {value: name for name, value in names.items() if inspect.isfunction(value)}
    marked = [name for value, name in functions.items() if vars(value).get("_is_autoserialize")]
    if len(marked) != 1:
        raise ArgumentError(
            f"say which function of {path} builds the pipeline, as in {path}:{[*marked, 'train'][0]}, or mark just one "
            "with @autoserialize of feedline.plugin.triton."
        )
    return marked[0]


def _call(path: Path, function: str | None) -> Any:
    sys.path.insert(0, str(path.resolve().parent))  # as when it is run, so that it finds its neighbours
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
        function = _marked(path, names) if function is None else function
        if function not in names:
            known = [name for name, value in names.items() if callable(value) and not name.startswith("_")]
            raise ArgumentError(f"{path} defines no '{function}'. {suggestion(function, known)}")
        return names[function]() if callable(names[function]) else names[function]
    except FeedlineError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise ArgumentError(f"{where}: {type(error).__name__}: {error}") from None
