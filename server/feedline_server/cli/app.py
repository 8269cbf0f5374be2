"""Gathers the commands, and turns Feedline's errors into one line and an exit status."""

import sys
from typing import Annotated

import typer

import feedline
from feedline_server.cli import bench, check, daemons, demo, doctor, pipelines, preview, versions


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"feedline {feedline.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Data preprocessing as a service: register a pipeline, and train on its batches from anywhere.

    New here? Run `feedline demo`.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    commands = demo.demo, daemons.serve, daemons.control, daemons.worker, pipelines.register, check.check, bench.bench
    for command in (*commands, preview.preview, doctor.doctor):
        app.command()(command)
    app.command("list")(pipelines.list_pipelines)
    for upkeep in (versions.versions, versions.delete, versions.prune):
        app.command()(upkeep)
    return app


def run() -> None:
    try:
        build_app()(prog_name="feedline")
    except feedline.FeedlineError as error:
        sys.exit(f"feedline: {error}")
