"""What an execution is asked to do. It is saved before the first call, so that a resume does the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tablevault.store.lookup import Snapshot
from tablevault.store.records import Edge, Record, Tally
from tablevault.values.column import Frame

OnError = Literal["fail", "pause", "continue"]

JOB_FILE = "job.json"


class Options(Record, frozen=True, kw_only=True):
    force_execute: bool = False
    on_error: OnError = "fail"
    max_cost: float | None = None
    executor: str | None = None


class Job(Record, frozen=True, kw_only=True):
    table_id: str
    table: str
    version: str
    author: str
    builders: dict[str, str]
    modules: dict[str, str]
    snapshot: Snapshot
    corrections: int
    working_directory: str
    """Relative to the vault, if it lies inside."""
    previous: str | None = None
    """The instance whose columns may be taken as they are."""
    options: Options = Options()
    description: str = ""
    origin: str | None = None
    from_draft: bool = False
    only_if_changed: bool = False
    new_modules: tuple[str, ...] = ()
    """Modules that go into the vault's code folder along with the instance."""
    inherited: tuple[str, ...] = ()
    """Forced operations that this forced one took over, whose calls count as its own."""


class RecordedRead(Record, frozen=True):
    """Something that a function read through `current_vault()`."""

    method: str
    arguments: str
    """Tagged JSON."""
    digest: str
    edges: tuple[Edge, ...] = ()


@dataclass(frozen=True)
class Host:
    """What the engine needs from the layers above it."""

    metadata: Callable[[str], Frame]
    """A metadata table by name."""
    reread: Callable[[RecordedRead], RecordedRead | None]
    """The same read, made now. None if it can no longer be made."""
    show: Callable[[Tally], None] = lambda tally: None
