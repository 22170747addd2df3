"""What a user's own packages were like when they were first seen, for a function that imports them.

The first release recorded nothing of them. Its calls and instances count as made with these.
"""

from contextlib import suppress

from tablevault.store import disk
from tablevault.store.layout import Layout


def first_seen(layout: Layout, fingerprint: str, digest: str, *, remember: bool) -> str:
    """`digest` is today's, which is the answer if there is no earlier one."""
    with suppress(FileNotFoundError):
        return layout.first_seen(fingerprint).read_text("ascii", errors="replace")
    if remember:
        disk.write(layout.first_seen(fingerprint), digest.encode())
    return digest
