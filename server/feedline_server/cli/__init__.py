"""The `feedline` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys


def main() -> None:
    try:
        from feedline_server.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
