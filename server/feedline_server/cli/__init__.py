"""The `feedline` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys

from feedline_server.native.collector import lasting_objects


def main() -> None:
    try:
        with lasting_objects():
            from feedline_server.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
