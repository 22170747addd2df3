"""Who is acting on a vault, and on behalf of which operation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from tablevault.builders.context import CURRENT, CallContext
from tablevault.store.records import UNFINISHED, OperationInfo, Tally
from tablevault.store.store import Store
from tablevault.values.records import Record

Progress = Callable[[str], AbstractContextManager[Callable[[Tally], None]]]
"""Given a title, shows a run's counts for as long as the block lasts."""


class ResourceKey(NamedTuple):
    table_id: str
    builder: str
    argument: str
    version: str


class Actor(Record, frozen=True):
    store: Store
    author: str
    progress: Progress = lambda title: nullcontext(lambda tally: None)
    announce: Callable[[OperationInfo], None] = lambda operation: None
    """Told of each execution that ends."""
    resources: dict[ResourceKey, Any] = {}
    """The live objects that `build` was given, which later runs by this actor may use too."""

    @property
    def parent(self) -> OperationInfo | None:
        """The unfinished operation whose id is the author's name."""
        found = self.store.catalog.operation(self.author)
        return found if found and found.status in UNFINISHED else None

    @property
    def root_author(self) -> str:
        found = self.store.catalog.operation(self.author)
        return found.root_author if found else self.author

    @property
    def call(self) -> CallContext | None:
        """The running call that this acts for."""
        context = CURRENT.get()
        is_ours = context and context.vault == str(self.store.layout.root)
        return context if context and is_ours and (context.operation or PLANNING) == self.author else None


PLANNING = "plan"
"""What `~id~` is while a plan runs the index builder. It names no operation, and cannot write."""
