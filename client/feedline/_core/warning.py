"""Warnings that would otherwise be logged at every epoch, or for every loader."""

import functools
import logging

log = logging.getLogger("feedline")


@functools.cache
def warn_once(message: str, *values: str | int) -> None:
    log.warning(message, *values)
