"""`doctor`: whether this machine works."""

import json
from typing import Annotated

import typer

from feedline_server.cli import options
from feedline_server.cli.options import flag
from feedline_server.cli.trial import unwind_on_signals


def doctor(
    device: options.Device = "auto",
    seconds: Annotated[float, flag("seconds", "How long to measure the rate for.", min=0)] = 3,
    batch_size: Annotated[int | None, flag("batch-size", "[default: 256 on a GPU, otherwise 64]", min=1)] = None,
    as_json: Annotated[bool, flag("json", "Print the findings as one JSON object, at the end.")] = False,
) -> None:
    """Check this machine: versions, the GPU and its kernels, the transports, and the rate.

    The exit status is 1 if a check fails. Having no GPU is no failure, except with --device gpu.
    """
    from feedline_server.cli.doctor.checks import examine

    unwind_on_signals()
    findings = []
    for finding in examine(device, seconds, batch_size):
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8} {finding.name:<20} {finding.detail}", flush=True)
    failed = sum(finding.status == "failed" for finding in findings)
    if as_json:
        print(json.dumps({"ok": not failed, "checks": [each.to_json() for each in findings]}, indent=1))
    else:
        print(f"\n{failed} of the checks failed." if failed else "\nThis machine works.")
    raise typer.Exit(1 if failed else 0)
