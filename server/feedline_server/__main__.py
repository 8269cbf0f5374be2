"""`python -m feedline_server` is the `feedline` command."""

from feedline_server.cli import main

main()
