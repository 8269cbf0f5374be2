"""`versions`, `delete` and `prune`."""

import json
import re
from typing import Annotated

import typer

import feedline
from feedline._core.settings import is_generated_name
from feedline_server.cli.access_options import connected_client
from feedline_server.cli.options import flag, flag_group
from feedline_server.cli.pipelines import print_table

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The pipeline's name.")]
_AsJson = Annotated[bool, flag("json", "Print JSON.")]


def _seconds_in(duration: str) -> float:
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", duration)):
        raise typer.BadParameter(f"{duration!r} is not a duration such as 90s, 30m, 12h or 7d.")
    return float(found[1]) * _SECONDS[found[2]]


@flag_group("client", connected_client)
def versions(client: feedline.Client, name: _Name, as_json: _AsJson = False) -> None:
    """Show a pipeline's versions, newest first, and when each was last used."""
    found = client.versions(name)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    columns = {"VERSION": "version", "STATUS": "status", "SAMPLES": "samples", "CREATED": "created"}
    columns |= {"LAST USED": "last_used", "IN USE": "in_use", "NOTE": "reason"}
    print_table(columns, [each | {"in_use": "yes" if each["in_use"] else "no"} for each in found], "")


@flag_group("client", connected_client)
def delete(
    client: feedline.Client,
    name: _Name,
    version: Annotated[str | None, flag("version", "Only this version.", metavar="ID")] = None,
) -> None:
    """Delete a pipeline or one of its versions, even if it is in use."""
    client.delete(name, version)
    print(f"{name} is deleted" if version is None else f"version {version} of {name} is deleted")


@flag_group("client", connected_client)
def prune(
    client: feedline.Client,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this pipeline.")] = None,
    keep: Annotated[int, flag("keep", "How many of each name's newest ready versions stay.", min=1)] = 1,
    older_than: Annotated[
        float | None,
        flag("older-than", "Only those last used this long ago, as in 12h or 7d.", metavar="TIME", parser=_seconds_in),
    ] = None,
    generated: Annotated[bool, flag("generated", "Also delete unused names that plugins made up, whole.")] = False,
    dry_run: Annotated[bool, flag("dry-run", "Only show what would be deleted.")] = False,
    as_json: _AsJson = False,
) -> None:
    """Delete old versions that are not in use. A checkpoint of one then needs its graph and files registered again."""
    found = client.prune(name, keep=keep, older_than=older_than or 0, generated=generated, dry_run=dry_run)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    results = {"deleted": "would be deleted" if dry_run else "deleted", "in_use": "kept: in use, or was just now"}
    rows = [each | {"result": result} for key, result in results.items() for each in found[key]]
    columns = {"PIPELINE": "name", "VERSION": "version", "LAST USED": "last_used", "RESULT": "result"}
    print_table(columns, rows, "Nothing to prune.")
    if not (name or generated) and (count := sum(is_generated_name(each["name"]) for each in client.pipelines())):
        print(f"Plugins made up {count:,} of the names. --generated deletes those that are not in use.")
