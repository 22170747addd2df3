"""The records that a vault stores. Their fields are its format: add some, but change none.

A field that is added to a record which users see as a dict is left out while it is unset, so that the
description of an old instance, which a call may have read, stays the same.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import msgspec

from tablevault.store import earlier_releases
from tablevault.store.names import normal
from tablevault.store.notes import Note
from tablevault.values import tagged
from tablevault.values.column import Encoding
from tablevault.values.records import Record

FORMAT = 3

Status = Literal["running", "paused", "interrupted", "succeeded", "failed", "stopped"]
UNFINISHED = ("running", "paused", "interrupted")


class VaultInfo(Record, frozen=True, kw_only=True):
    format: int
    author: str
    description: str
    created: str


class TableInfo(Record, frozen=True, kw_only=True):
    id: str
    name: str
    description: str = ""
    author: str
    operation: str
    created: str
    single_active: bool = False
    has_side_effects: bool = False
    aliases: tuple[str, ...] = ()
    retired: int = 0
    """Instances with a sequence up to this one cannot be referenced."""
    corrections: int = 0
    """How many times the table's corrections have changed."""
    corrections_checksum: str = ""
    """Of all its correction files, each chained to those before it."""
    deleted: bool = False
    current: str | msgspec.UnsetType = msgspec.UNSET
    """The version that is meant where none is named. Earlier releases set it only on a `promote`."""
    been_current: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """The versions that are or have been current. While it is unset, all count as such."""
    checks: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """SQL that each instance must pass before readers get it."""
    other_ids: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """Those that it has in other vaults, where it was made apart. The calls made under them are reused."""
    has_rivals: bool | msgspec.UnsetType = msgspec.UNSET
    """One of its corrections has lost to another in a merge."""

    @property
    def ids(self) -> tuple[str, ...]:
        return (self.id, *(self.other_ids or ()))

    @property
    def has_one_instance(self) -> bool:
        """Only its newest instance can be read, whatever its version. So it has no current version."""
        return self.single_active or self.has_side_effects

    def is_named(self, name: str) -> bool:
        """Whether `name` is the table's name or one of its aliases."""
        return normal(name) in map(normal, (self.name, *self.aliases))

    def renamed(self, name: str) -> Self:
        """The old name stays an alias."""
        aliases = tuple(each for each in (*self.aliases, self.name) if normal(each) != normal(name))
        return self.but(name=name, aliases=aliases)


class DraftInfo(Record, frozen=True, kw_only=True):
    version: str
    description: str = ""
    author: str
    operation: str
    created: str
    external: bool = False
    origin: str | None = None


class FormerName(Record, frozen=True):
    """What a column was called before it was renamed."""

    name: str
    corrections: int
    """The table's revision of corrections then."""


class Rename(Record, frozen=True):
    """The corrections of the column `old` belong to `new`; if `old` is in use again, those up to `until`."""

    old: str
    new: str
    until: int | None


def renames_of(former: Mapping[str, Sequence[FormerName]], in_use: Collection[str]) -> list[Rename]:
    """From each column's former names. The earliest rename comes first."""
    pairs = [(each, new) for new, names in former.items() for each in names]
    pairs.sort(key=lambda pair: pair[0].corrections)
    return [Rename(each.name, new, each.corrections if each.name in in_use else None) for each, new in pairs]


class ColumnInfo(Record, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    type: str
    encoding: Encoding = "plain"
    builder: str | None = None
    digest: str
    """A hash of the cells, whatever file they are in."""
    checksum: str
    """Of its one file, or of the list of its parts."""
    parts: int = 0
    """How many parts that list has. 0 if there is no list."""
    manifest: str | None = None
    """The checksum of the list of its artifacts."""
    folder: str = ""
    """The sub-folder of its artifacts, where another column uses the same names."""
    marks: str | None = None
    """The checksum of the list of its marked cells."""
    failed: int = 0
    corrected: int = 0
    confirmed: int = 0
    predicted: int = 0
    other_counts: dict[str, int] = {}
    """Of the cell states that have no field above."""
    former_names: tuple[FormerName, ...] = ()

    def count(self, state: str) -> int:
        return int(getattr(self, state, self.other_counts.get(state, 0)))

    def with_counts(self, counts: Mapping[str, int]) -> Self:
        own = {state: count for state, count in counts.items() if hasattr(self, state)}
        return self.but(**own, other_counts={s: n for s, n in counts.items() if n and s not in own})


class CodeInfo(Record, frozen=True, kw_only=True):
    module: str
    function: str
    built_in: bool
    is_custom: bool | None = None
    fingerprint: str


SELF = "self"
"""The `table` of an edge that reads the instance's own columns."""
CORRECTIONS_FIELD = "corrections"
"""The `field` of an edge to cells that only a correction looks at."""
QUERY_FIELD = "query"
COPY_FIELD = "copied"
"""The `field` of an edge to what a written dataframe was read from. The copy does not follow its source."""
READS_FIELD = "current_vault()"
"""The `field` of an edge to what a function read through the vault."""


class Edge(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What one reference read."""

    builder: str | None = None
    field: str
    reference: str
    table: str
    """The name as it was written, or `self`."""
    table_id: str | None = None
    selector: str | None = None
    """The instance id or version that was written, if any."""
    instance_id: str | None = None
    columns: dict[str, str]
    """The digest of each column read."""
    primary_key: tuple[str, ...] = ()
    whole: bool = False

    def following(self, then: Mapping[str, ColumnInfo], now: Mapping[str, ColumnInfo]) -> Self:
        """After rows of the source were moved or dropped, which makes no reader stale."""
        moved = (name for name in now if name in then and then[name].digest == self.columns.get(name))
        return self.but(columns=self.columns | {name: now[name].digest for name in moved})


class RecordedRead(Record, frozen=True):
    """Something that a function read through `current_vault()`, or by itself: see `builders/outside.py`."""

    method: str
    arguments: str
    """Tagged JSON."""
    digest: str
    edges: tuple[Edge, ...] = ()
    stamp: str = ""
    """Of a file: its size and times. While they hold, it need not be read."""

    def __hash__(self) -> int:
        return hash((self.arguments, self.digest))


class Arrivals(Record, frozen=True, omit_defaults=True):
    """Which file and operation brought each row: see `store/arrivals.py`."""

    rows: ColumnInfo
    deliveries: ColumnInfo
    dtypes: dict[str, str] = {}
    """The types that were declared for the rows."""

    @property
    def columns(self) -> tuple[ColumnInfo, ColumnInfo]:
        return self.rows, self.deliveries


class WholeResult(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What is recorded for a call that made whole columns. The cells are stored as objects."""

    rows: int
    columns: tuple[ColumnInfo, ...]
    objects: tuple[str, ...]
    keys: tuple[str, ...] | None = None
    """The digests of the key columns, if its rows were matched by key. It then fits only those keys."""
    unnamed: bool = False
    """The function gave bare values, so the columns' names chose nothing."""
    arrivals: Arrivals | None = None
    notes: tuple[str, ...] = ()
    """Of an ingest: how its rows differ from the table's earlier ones."""

    @staticmethod
    def decode(value: bytes) -> "WholeResult":
        return msgspec.convert(tagged.decode(value), WholeResult)


class OwnCode(Record, frozen=True):
    """The user's own packages, outside the vault, that a function imports."""

    digest: str
    folders: tuple[str, ...]
    """Where they were found."""


class Watched(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A file or folder outside the vault that an instance was read from."""

    builder: str
    path: str
    folder: bool = False
    patterns: tuple[str, ...] = ()
    recursive: bool = False
    files: tuple[str, ...] = ()
    """If given, only these count: paths from the folder, or patterns."""
    checksum: str
    stamp: str
    """A hash of names, sizes and times. While it holds, no file need be read."""
    query: str | None = None
    """Of a database, which has no checksum or stamp: only running this again tells whether it changed."""


class WalkInfo(Record, frozen=True, kw_only=True):
    """Some rows that one classifier labelled, and their audit."""

    id: str
    predicted: int
    audits: int
    disagreements: int
    unanswered: int
    """Audits whose call failed. They are among the disagreements."""
    budget: int
    """With `confidence`, no more of the column's predictions than this differ from the model's answers."""
    confidence: float
    trained_on: int
    """How many answers and corrections trained the classifier."""
    training_calls: str
    """The checksum of the file that names the calls among those."""


class LabelInfo(Record, frozen=True):
    label: Any
    audits: int
    """Of rows that were predicted to have it."""
    disagreements: int
    missed: int
    """Audits in which the model gave it and the classifier another."""
    rare: bool
    """It is on fewer rows than may disagree."""


class CascadeInfo(Record, frozen=True, kw_only=True):
    """What a builder's cascade did, as of its execution."""

    rows: int
    asked: int
    """The rows that went to the model, in this run or an earlier one."""
    predicted: int
    saved: float | None
    """USD that the predicted rows would have cost, at the mean cost of the others. None if unknown."""
    agreement: float
    """The least share of the rows that agrees with the model, with `confidence`."""
    confidence: float
    walks: tuple[WalkInfo, ...]
    labels: tuple[LabelInfo, ...]
    question: str
    """A hash of the text that all rows' prompts share, and of the kind of features."""
    state: str
    """The checksum of the list of its files."""
    has_lost_rows: bool
    """It has learnt from rows that have since been edited or removed."""
    has_untraced_rows: bool
    """Some of those may have been in no instance, since the run that had them did not finish."""

    def shown(self) -> dict[str, Any]:
        hidden = ("question", "state", "has_lost_rows", "has_untraced_rows")
        facts = {name: value for name, value in self.to_dict().items() if name not in hidden}
        for walk in facts["walks"]:
            del walk["training_calls"]
        return facts

    def walk(self, walk_id: str) -> WalkInfo | None:
        return next((each for each in self.walks if each.id == walk_id), None)


Role = Literal["value", "condition"]
REVISION = 1


class Read(Record, frozen=True, omit_defaults=True):
    """Some columns of one source, and where to find which of their rows were read."""

    table: str
    columns: list[str]
    """Empty where only the number of rows counts, and the table has no key."""
    selector: str | None = None
    role: Role = "value"
    rows: str | None = None
    """The column of the `sources` file that holds the row numbers. None if traced only by column."""


class Trace(Record, frozen=True, omit_defaults=True):
    """Which source cells made each cell of a query's result."""

    columns: dict[str, list[Read]]
    conditions: list[Read] = []
    """What decided that a row is in the result, and in which group."""
    reason: str | None = None
    """Why some or all of the reads are traced only by column."""
    is_local: bool | None = None
    """Taking a source row away only takes away the result rows that name it, and adds or changes none.

    None in a trace that 0.2.0 stored; `with_locality` works out both fields from the query's text.
    """
    is_local_to_groups: bool | None = None
    """Taking a source row away may change or take away the result rows that name it, and affects no other.

    No row is added or moved. It holds if `is_local` does, and also for a semi join, and for GROUP BY,
    DISTINCT or UNION as the last step. A row may then name several rows of one source.
    """

    revision: int = 0
    """Of what queries mean. In 0, every JSON column was text, and `score` could stand for `Score`."""

    @property
    def by_cell(self) -> bool:
        return self.reason is None


class BuilderInfo(Record, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    type: str
    columns: tuple[str, ...]
    index: bool = False
    return_type: str
    cache: str
    code: CodeInfo | None = None
    helpers: tuple[CodeInfo, ...] = ()
    """A model's tools and validators."""
    own_code: OwnCode | None = None
    settings: dict[str, Any] = {}
    """The resolved fields that say how it ran, such as `nthreads`."""
    inputs: dict[str, bool] = {}
    """The fields that are resolved for each row, and whether each is always text."""
    written_out: dict[str, Any] = {}
    """The fields that had shorthand for this row's cells, with references in its place."""
    keywords: dict[str, str] = {}
    outside: str | None = None
    """A hash of the files and environment variables that its calls read by themselves, if any."""
    pool: str
    former_columns: tuple[tuple[str, ...], ...] = ()
    """Its columns before each rename. The calls made then are still reused."""
    pool_size: int = 0
    """How many segments the pool had. A later one may hold newer answers to the same calls."""
    signature: str | None = None
    """A hash of all that its cells depend on, where that is known without a call."""
    calls: str | None = None
    """The checksum of the file that names each row's call."""
    segments: tuple[str, ...] = ()
    more_segments: bool = False
    """`segments` has only the first few of those that its rows' calls lie in."""
    blocks: str | None = None
    """The checksum of the file with a hash of the inputs of each block of rows."""
    trace: Trace | None = None
    """Of a query: what each of its columns read."""
    source_rows: str | None = None
    """Of a query: the checksum of the file that has each row's source rows."""
    cascade: CascadeInfo | None = None

    @property
    def passes_failures_on(self) -> bool:
        """Whether it is a built-in row maker, which can take a failed cell and give a failed cell."""
        return bool(self.code and self.code.built_in and self.cache == "never")


class InstanceInfo(Record, frozen=True, kw_only=True, dict=True):
    id: str = ""
    table: str
    table_id: str
    version: str
    sequence: int = 0
    """Its place among all the vault's instances, in the order of their commits."""
    description: str = ""
    author: str = ""
    operation: str = ""
    created: str = ""
    status: Literal["complete", "partial"] = "complete"
    external: bool = False
    origin: str | None = None
    aside: bool | msgspec.UnsetType = msgspec.UNSET
    """Readers of a table that has no `current` pass over it."""
    edited: bool = False
    """It is its origin with some cells set by an author, and no builder ran."""
    unedited: str | None = None
    """Of an edited instance: the nearest origin whose builders ran."""
    rows: int = 0
    primary_key: tuple[str, ...] = ()
    schema: tuple[ColumnInfo, ...] = ()
    builders: tuple[BuilderInfo, ...] = ()
    lineage: tuple[Edge, ...] = ()
    sources: tuple[Watched, ...] = ()
    arrivals: Arrivals | msgspec.UnsetType = msgspec.UNSET
    corrections: int = 0
    by_hand: tuple[str, ...] = ()
    """Rows and columns that an author added or dropped, which the next execution undoes."""
    notes: tuple[str, ...] = ()
    """As users see them. The code reads `typed_notes`, and writes both fields through `with_notes`."""
    note_records: tuple[Note, ...] | msgspec.UnsetType = msgspec.UNSET
    working_directory: str | None = None
    outside: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    """For each path outside the vault that it names: the way there from the vault."""
    former_keys: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """Earlier instances whose primary key had other types. The calls made under those are still reused."""
    shared_files: str | msgspec.UnsetType = msgspec.UNSET
    """The folder beside it that has its artifacts, if they are too many to be linked into each instance."""
    added_files: bool | msgspec.UnsetType = msgspec.UNSET
    """Its artifacts differ from that folder's. Those that the folder lacks are in the table's `files`."""
    revision: int | msgspec.UnsetType = msgspec.UNSET
    """How many times `forget` has altered it."""
    unsettled: bool | msgspec.UnsetType = msgspec.UNSET
    """`forget` took rows from it or its sources, and its builders may now make other rows or cells."""
    merged_with: str | msgspec.UnsetType = msgspec.UNSET
    """Another vault's instance, whose work a pull joined with this one's."""
    unjoined: bool | msgspec.UnsetType = msgspec.UNSET
    """Two vaults executed its version, and it has the cells of only one."""
    failed_checks: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    """The table's checks that it does not pass, each with the number of rows at fault."""
    metadata: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    """For each metadata table that it read: a digest of the rows that following that table does not add."""
    packages: dict[str, str] = {}
    checksums: dict[str, str] = {}
    """Of each file but the artifacts, by its path in the instance."""

    @cached_property
    def columns(self) -> Mapping[str, ColumnInfo]:
        return {column.name: column for column in self.schema}

    def count(self, state: str) -> int:
        """How many of its cells are in a state that is counted."""
        return sum(column.count(state) for column in self.schema)

    @property
    def failed(self) -> int:
        return self.count("failed")

    @property
    def index(self) -> BuilderInfo | None:
        """The builder that made its rows."""
        return next((builder for builder in self.builders if builder.index), None)

    @property
    def keeps_rows(self) -> bool:
        """Its index builder is not run again when its sources change, unless rows were forgotten there."""
        is_whole = not (self.unsettled or self.failed)
        return bool(is_whole and self.index and self.index.settings.get("keep_answers"))

    @property
    def reads_database(self) -> bool:
        return any(each.query for each in self.sources)

    @property
    def is_rejected(self) -> bool:
        """It failed a check, and so was committed under a version that nobody reads."""
        return bool(self.aside and self.failed_checks)

    @property
    def given_columns(self) -> tuple[str, ...]:
        """The columns that came with its rows, and were not computed for them."""
        makers = {builder.name for builder in self.builders if not builder.index}
        return tuple(column.name for column in self.schema if column.builder not in makers)

    @property
    def cascades(self) -> dict[str, dict[str, Any]]:
        """What users are shown of each column's cascade."""
        return {each.columns[0]: each.cascade.shown() for each in self.builders if each.cascade}

    @property
    def renames(self) -> list[Rename]:
        return renames_of({column.name: column.former_names for column in self.schema}, self.columns)

    @property
    def typed_notes(self) -> tuple[Note, ...]:
        if self.note_records is msgspec.UNSET:
            return tuple(map(earlier_releases.note, self.notes))
        return self.note_records

    def with_notes(self, notes: Sequence[Note]) -> Self:
        return self.but(notes=tuple(map(str, notes)), note_records=tuple(notes) or msgspec.UNSET)

    def builder(self, name: str | None) -> BuilderInfo | None:
        return next((builder for builder in self.builders if builder.name == name), None)

    def part(self, columns: Iterable[str], builder: BuilderInfo | None = None) -> Self:
        """With only some columns, and only one builder's other files."""
        own = {p: sum_ for p, sum_ in self.checksums.items() if builder and f"/{builder.name}." in p}
        schema, builders = tuple(self.columns[name] for name in columns), (builder,) if builder else ()
        arrivals = self.arrivals if builder and builder.index else msgspec.UNSET
        return self.but(schema=schema, builders=builders, arrivals=arrivals, checksums=own)

    def with_builder(self, name: str | None, **changes: Any) -> Self:
        return self.but(builders=tuple(b.but(**changes) if b.name == name else b for b in self.builders))

    def maker(self, column: str) -> BuilderInfo | None:
        """None for a column that an author wrote."""
        return self.builder(self.columns[column].builder)


class Lock(Record, frozen=True):
    scope: str
    """A table's id, or a word for what belongs to no table."""
    resource: str
    """`*` covers the whole scope."""
    exclusive: bool = True


class Tally(Record, frozen=True, kw_only=True):
    """Counts of column calls, and their spend."""

    computed: int = 0
    reused: int = 0
    failed: int = 0
    total: int = 0
    cost: float = 0.0
    unpriced: int = 0
    """Calls that used tokens at an unknown price."""
    builder: str | None = None
    waiting_for: str | msgspec.UnsetType = msgspec.UNSET
    """Another operation, which is making calls that this one needs."""
    moved: tuple[int, int] | msgspec.UnsetType = msgspec.UNSET
    """Of a transfer: the bytes so far, and all."""


class OperationInfo(Record, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    kind: str
    status: Status
    author: str
    root_author: str
    parent: str | None = None
    depth: int = 0
    table: str | None = None
    table_id: str | None = None
    version: str | None = None
    arguments: dict[str, Any] = {}
    started: str
    ended: str | None = None
    instance_id: str | None = None
    tally: Tally = Tally()
    error: str | None = None
    notes: tuple[str, ...] = ()
    request: Literal["pause", "stop", "materialize"] | None = None
    decided_by: str | None = None
    """Who last paused, resumed or stopped it."""
    replaces: tuple[str, ...] = ()
    made_table: bool = False
    abandoned: bool = False
    """Its process died before it did anything, so its id may be used again."""


class SegmentInfo(Record, frozen=True, kw_only=True):
    """One builder's calls in one run of one operation."""

    id: str
    pool: str
    """Calls can stand in for one another only within a pool."""
    table_id: str
    builder: str
    columns: tuple[str, ...]
    operation: str
    author: str
    created: str
    reusable: bool
    sequence: int = 0
    index: bool = False
    calls: int = 0
    errors: int = 0
    cost: float = 0.0
    unpriced: int = 0
    reserved: float = 0.0
    of_steps: bool = False
    """Its calls were made inside other calls."""
    has_steps: bool = False
    has_objects: bool = False
    all_answered: bool = False
    """Every call has a result. Format 1 left it out."""
    written: dict[str, tuple[str, str]] = {}
    """How each argument starts and ends, as far as the builder's own text fixes that."""
    own_code: str = ""
    """The digest of the user's own packages that its function imported. The first release left it out."""
    checksum: str = ""


class Judged(Record, frozen=True):
    """A source cell as it was when a correction was made."""

    table_id: str
    key: str
    column: str
    digest: str


class Restoration(Record, frozen=True):
    """Which earlier correction an undo brought back, and who did that when."""

    of: str
    author: str
    created: str


class Correction(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Keys and values are tagged JSON. With `withdrawn`, it ends the cell's correction."""

    id: str
    key: str
    column: str
    value: str = "null"
    replaced: str = "null"
    author: str
    reason: str = ""
    created: str
    operation: str
    instance_id: str
    judged: tuple[Judged, ...] = ()
    withdrawn: bool = False
    confirmed: bool = False
    """Its author found the value right, so `value` is the one that the cell had."""
    lost_to: str | None = None
    """The id of one on the same cell that was pushed first, and that this one's author had not seen."""
    failure: str | None = None
    """The error of the cell that it replaced, if that was failed."""
    prediction: str | None = None
    """The note of the mark on the cell that it replaced, if that was predicted."""
    erased: bool = False
    """`forget` emptied it. It only keeps the place of the lines after it."""
    restored: Restoration | None = None
    """Set on the copy that an undo makes, which keeps the first one's author, time and reason."""
