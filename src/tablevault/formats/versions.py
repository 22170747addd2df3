"""The numbered readers. Better text means new prompts, so a table keeps the reader that it began with."""

from tablevault.errors import ArgumentError

FIRST_READER = 1
NEWEST_READER = 2
"""Raise it when a file that could be read before gives other text or cells, and keep the older rules."""


def check_reader(reader: object) -> int:
    """The reader with this number, or the newest for None."""
    if reader is None:
        return NEWEST_READER
    if type(reader) is not int or not FIRST_READER <= reader <= NEWEST_READER:
        raise ArgumentError(
            f"reader must be a number from {FIRST_READER} to {NEWEST_READER}, not {reader!r}."
        )
    return reader
