"""The records that an unfinished execution keeps in its work folder."""

from typing import Literal

from tablevault.store import earlier_releases, names
from tablevault.store.lookup import Snapshot
from tablevault.store.records import BuilderInfo, Edge, InstanceInfo
from tablevault.values.plain import Failure, FailureKind
from tablevault.values.records import Record

OnError = Literal["fail", "pause", "continue"]

JOB_FILE = "job.json"
PROGRESS_FILE = "progress.json"
CHECKPOINT_FILE = "checkpoint.json"
CLAIM_FILE = "claim"
"""The pool and the keys of the calls that it is making now."""
STREAM_FILE = "stream"


def keys_file(builder: str) -> str:
    return f"keys-{builder}"


def metadata_file(table: str) -> str:
    return f"metadata{names.slug(table.lower())}.json"


class Options(Record, frozen=True, kw_only=True):
    force_execute: bool = False
    on_error: OnError = "fail"
    max_cost: float | None = None
    executor: str | None = None
    checks: tuple[str, ...] | None = None
    """The table's from now on. None leaves them as they are."""
    skip_checks: str | None = None


class Job(Record, frozen=True, kw_only=True):
    """What an execution is asked to do. It is saved before the first call, so that a resume does the same."""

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


class RunningBuilder(Record, frozen=True, kw_only=True):
    """The builder that is running."""

    name: str
    dtypes: dict[str, str]
    primary_key: tuple[str, ...] = ()
    file: str
    """Its keys, or its stream of rows."""
    origins: str | None = None
    """With keys: the calls that it reuses."""
    asked: int | None = None
    """With keys: how many rows the file lists before their keys. Format 1 has just a key for every row."""
    failed: dict[int, str] = {}
    failure_kinds: dict[int, FailureKind] = {}
    blank: list[int] = []
    """The rows that `when` leaves null."""
    corrected: list[tuple[str, int, str, str]] = []
    """A column, a row, the correction's id, and its value."""
    confirmed: list[str] = []
    """The ids of those that are confirmations."""

    def failures(self) -> dict[int, Failure]:
        kinds, parse_kind = self.failure_kinds, earlier_releases.failure_kind
        return {row: Failure(why, kinds.get(row) or parse_kind(why)) for row, why in self.failed.items()}


class Checkpoint(Record, frozen=True, kw_only=True):
    """How far a run has come."""

    info: InstanceInfo
    waiting: tuple[BuilderInfo, ...]
    """The builders that have not finished, in order."""
    edges: tuple[Edge, ...]
    """What those are known to read."""
    modules: tuple[str, ...]
    running: RunningBuilder | None = None


class Advance(Record, frozen=True):
    """A later line of the checkpoint's file."""

    info: InstanceInfo
    """With only the columns, builders and edges that are new."""
    running: RunningBuilder | None


GROWING_FIELDS = ("schema", "builders", "lineage")
"""Those of which an `Advance` has only what is new."""
