"""The interface of a builder type. The built-in types use it as a plug-in would."""

import ast
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from textwrap import dedent
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tablevault.builders.code import BuilderCode
from tablevault.builders.outside import OutsideReads
from tablevault.builders.python.loader import ModuleLoader
from tablevault.builders.references.syntax import Part
from tablevault.errors import FieldError as FieldError
from tablevault.errors import suggest
from tablevault.values.column import Column
from tablevault.values.dtypes import parse_dtype
from tablevault.values.records import Record
from tablevault.values.text import shorten

FEATURES = ("cascade", "features")
"""The place in a builder file of what the classifier sees."""
FEATURES_FIELD = ".".join(FEATURES)
MAX_THREADS = 2048
ALL_COLUMNS = "*"
ReturnType = Literal["dataframe", "row-wise", "generator", "batch"]
Cache = Literal["row", "shared", "never"]


def _describe_fields(schema: dict[str, Any], kind: type[BaseModel]) -> None:
    """Add the fields' docstrings. Pydantic's own option would parse the source at every import."""
    for base in reversed(kind.__mro__[: kind.__mro__.index(BaseModel)]):
        with suppress(OSError, TypeError):  # it has no source file
            for pair in pairwise(ast.iter_child_nodes(ast.parse(dedent(inspect.getsource(base))).body[0])):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        if info := kind.model_fields.get(name):
                            schema["properties"][info.alias or name]["description"] = inspect.cleandoc(text)


_CONFIG = ConfigDict(extra="forbid", frozen=True, defer_build=True, json_schema_extra=_describe_fields)


class CascadeOptions(BaseModel):
    """The terms on which a classifier may label rows in a model's place."""

    model_config = _CONFIG

    agreement: float
    """The least share of rows that must be as the model would answer, such as 0.95."""
    confidence: float = 0.95
    """The chance that this holds."""
    seed: int = 0
    """Draws the rows to train on and to audit."""
    features: str | None = None
    """A reference to the row's text or vector. Default: the row's text in the prompt."""

    @model_validator(mode="before")
    @classmethod
    def _is_well_formed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError(f"it is a mapping, such as {{agreement: 0.95}}, and not {shorten(given)}")
        for name, value in given.items():
            if name not in cls.model_fields:
                raise ValueError(f'it has no field "{name}".{suggest(str(name), cls.model_fields)}')
            if name in ("agreement", "confidence") and not (isinstance(value, float) and 0 < value < 1):
                whole = " For all rows, leave the cascade out." if name == "agreement" and value == 1 else ""
                rule = f"{name} is a share above 0 and below 1, such as 0.95"
                raise ValueError(f"{rule}, and not {shorten(value)}.{whole}")
        if "agreement" not in given:
            raise ValueError("it needs agreement, the least share of rows that the model would agree with")
        if type(given.get("seed", 0)) is not int:
            raise ValueError(f"seed is a whole number, and not {shorten(given['seed'])}")
        if not isinstance(given.get("features"), str | None):
            raise ValueError("features is a reference, such as <<docs.text[self.key]>>")
        return given


class Cascade(Record, frozen=True):
    options: CascadeOptions
    choices: Sequence[Any]
    features: Part
    """What the classifier sees of a row."""


def split_off(value: Any, key: str | None) -> tuple[Any, dict[str, Any]]:
    """A field's value without one key, and a mapping of that key alone. Any other value stays whole."""
    if not isinstance(value, dict) or key is None or key not in value:
        return value, {}
    return {name: each for name, each in value.items() if name != key}, {key: value[key]}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
Count = Annotated[int, BeforeValidator(_no_bool)]


@dataclass
class Setup:
    """What a spec may use to make its calls."""

    modules: Mapping[str, str]
    """The source of each of the vault's modules."""
    working_directory: str
    """Where the operation began. Relative paths start here, also after a resume."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the calls are over."""
    resources: Mapping[str, Any] = field(default_factory=dict)
    """The live objects that `resource()` gave for this builder's arguments, where this process has them."""
    row_columns: Sequence[str] = ()
    """The names of this row's cells, for messages."""
    fingerprints: dict[Any, str | None] = field(default_factory=dict)
    """Of the functions that its steps have run."""
    models: Any = None
    """The `Models` that its calls have asked."""
    outside: OutsideReads | None = None
    """Watches what the user's code reads by itself."""
    sample: Callable[[], Sequence[Mapping[str, Any]]] = tuple
    """Gives the arguments of an even sample of the calls to come. The engine sets it before the first."""
    most_in_flight: Callable[[], int] | None = None
    """`make_call` may set it, for an async function whose number of calls in flight changes as it runs."""

    @cached_property
    def loader(self) -> ModuleLoader:
        return self.cleanup.enter_context(closing(ModuleLoader(self.modules)))

    def watched(self, vault: str | None) -> AbstractContextManager[None]:
        """Load users' code in this block. From then on, what it reads by itself is recorded."""
        self.outside = OutsideReads(self.working_directory, vault)
        return self.outside.importing()


@dataclass(frozen=True)
class Estimate:
    """What one call is expected to use. `ceiling` is the most that it can cost, if that is known."""

    input_tokens: int
    output_tokens: int
    cost: float | None
    ceiling: float | None = None
    context: int | None = None
    """The tokens that the model's context holds, if that is known."""


class RemoteWork(Protocol):
    """Calls that are handed over together and answered later, as by a provider's batch API."""

    @property
    def pending(self) -> list[str]:
        """The ids of calls that still need an answer: 32 hex digits, the same in every run."""

    @property
    def halting(self) -> Literal["stop", "pause"] | None:
        """On `stop`, cancel what is out, `settle` what finished, and return. On `pause`, just return."""

    @property
    def budget(self) -> float | None:
        """USD left under `max_cost`, or None with no cap."""

    def arguments(self, call_id: str) -> dict[str, Any]:
        """The inputs of a pending call."""

    def settle(self, call_id: str, finish: Callable[[], Any]) -> None:
        """Record one attempt: `finish` runs as a call does. The id stays pending if it is to be retried.

        An id that is not pending is recorded too, since it was paid for.
        """

    def is_recorded(self, receipt: str) -> bool:
        """Whether an attempt with `record_detail(receipt=...)` is on record, from any run."""

    def load_notes(self) -> Any:
        """What `save_notes` last kept for this builder, in this operation or an earlier one; else None."""

    def save_notes(self, notes: Any) -> None:
        """Durably keep JSON data, such as the ids of what is out. None removes it."""

    def sleep(self, seconds: float) -> None:
        """Wait, but return early when `halting` changes."""


class BuilderSpec(BaseModel):
    """The fields that every builder has. Subclass it to add a builder type.

    References in a field are resolved before the spec is made, except in `input_fields`: those hold
    their text as written, are resolved for each row, and reach the call as keyword arguments.
    Every field that a subclass adds counts in the call key, unless it is in `neutral_fields`.
    """

    model_config = _CONFIG

    input_fields: ClassVar[tuple[str, ...]] = ()
    text_fields: ClassVar[tuple[str, ...]] = ()
    """The input fields that are always text, even when they are one reference."""
    shorthand_fields: ClassVar[tuple[str, ...]] = ()
    """The input fields in which `{name}` is this row's cell."""
    file_field: ClassVar[str | None] = None
    """The input that is given each artifact of a text field. The text then has the file's name."""
    neutral_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change a result, such as a time-out."""
    json_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that are sent to a service as JSON, where `0` and `0.0` mean the same."""
    judging_input: ClassVar[str | None] = None
    """An input that only `judge` depends on, and that so counts in no call key."""
    kept_keys: ClassVar[Mapping[str, str]] = {}
    """For a field that is a mapping: one key whose references stay as they are written."""
    revision: ClassVar[int] = 1
    """Raise it when a new release of the type gives different results, so that none is reused."""

    builder_type: str
    """IndexBuilder, SQLBuilder, ColumnBuilder, CopyBuilder, LLMBuilder, EmbeddingBuilder or a plug-in."""
    changed_columns: Names = Field(min_length=1)
    """The columns that this builder makes."""
    description: str = ""
    """A note for readers."""
    primary_key: Names = []
    """Index builder only: the columns that identify a row."""
    keep_old: bool = False
    """Index builder only: keep earlier rows that it no longer gives."""
    column_order: Names = []
    """Index builder only: the order of the columns that follow its own. The rest come last."""
    dtypes: dict[str, str] = {}
    """A pandas or Arrow type, or artifact_string, for some columns."""
    nthreads: Count | None = Field(None, ge=1, le=MAX_THREADS)
    """Calls in flight."""
    cache: Cache | None = None
    """Which equal calls are reused: this row's, any table's, or none."""
    when: str | bool | None = None
    """A reference. Where it is false or null, no call is made and the cell is null."""
    keep_answers: bool = False
    """A row whose own inputs are unchanged keeps its answer, whatever became of the prompt or the model."""
    retries: Count = Field(0, ge=0, le=100)
    """More tries after an exception."""
    row_save: bool = True
    """Accepted; every row is saved anyway."""
    dependencies: Names = []
    """More tables to record as lineage."""
    cpus: float = Field(1, ge=0)
    """CPUs for each Ray worker."""
    gpus: float = Field(0, ge=0)
    """GPUs for each Ray worker."""

    @field_validator("dtypes")
    @classmethod
    def _known_dtypes(cls, dtypes: dict[str, str]) -> dict[str, str]:
        for name in dtypes.values():
            parse_dtype(name)
        return dtypes

    @abstractmethod
    def make_call(self, setup: Setup) -> Callable[..., Any]:
        """The function, plain or `async`, that makes one call. Threads may share it.

        This runs before the first call of an execution, even if none turns out to be needed, so
        leave slow set-up and missing credentials to the function's first use.
        """

    def inputs(self) -> dict[tuple[str, ...], Any]:
        """Each input as written, by its place in the file. The last part names the argument."""
        return {(name,): value for name in self.input_fields if (value := getattr(self, name)) is not None}

    def fingerprint(self) -> Any:
        """Plain data for all that decides a result, apart from the inputs and `code`."""
        skipped = {*BuilderSpec.model_fields, *self.input_fields, *self.neutral_fields}
        # Leaving defaults out lets a later release add a field without changing any key.
        fields = self.model_dump(exclude=skipped, exclude_defaults=True, by_alias=True)
        return sorted(fields.items(), key=lambda item: item[0])

    def earlier_calls(self) -> "tuple[BuilderSpec, str, Callable[[Any], bool]] | None":
        """If only some calls of an earlier release are still right: the spec with that release's
        fingerprint, the name of an input, and whether the call for a value of that input is right.
        """
        return None

    def earlier_fingerprints(self) -> list[Any]:
        """Other fingerprints under which earlier releases recorded calls that are equal to this builder's."""
        return []

    def code(self, modules: Mapping[str, str]) -> BuilderCode | None:
        """The vault's or built-in function that the calls run, if any."""
        return None

    def helpers(self, modules: Mapping[str, str]) -> list[tuple[BuilderCode, bool]]:
        """Other functions that the calls run, each with whether it counts in their keys."""
        return []

    def judge(self, setup: Setup) -> Callable[[Any, Any], object] | None:
        """A function of a recorded result and its `judging_input`. It raises if that is not to be reused."""
        return None

    def can_give(self, result: Any) -> bool:
        """Whether an earlier builder's result is one that this builder could have, and so may keep."""
        return True

    def typed_column(self, name: str) -> Column | None:
        """A column of the type that this one of its own will have, where that is known before any call."""
        dtype = self.dtypes.get(name, "object")
        return None if dtype == "object" else parse_dtype(dtype).column([])

    def call_type(self, inputs_vary: bool) -> ReturnType:
        """What one call makes."""
        return "row-wise"

    def rows_per_call(self) -> int:
        """The size of a batch, where `call_type` is `batch`."""
        return 1

    def result_converter(self) -> Callable[[Any], Any] | None:
        """A function that each row's result passes through, new or on record, before it becomes cells."""
        return None

    def cascade_over(self) -> tuple[CascadeOptions, Sequence[Any]] | None:
        """If a classifier may stand in for some calls: on what terms, and the labels that a call can give."""
        return None

    def default_threads(self) -> int:
        return 1

    def uses_executor(self) -> bool:
        """Whether calls go to worker processes or Ray. Calls to a service gain nothing there."""
        return True

    def is_free(self) -> bool:
        """Whether calls are known to cost nothing, so that `max_cost` does not hold them back."""
        return False

    def unpriced(self) -> str | None:
        """Why the cost of a call cannot be known. Such a builder is refused under `max_cost`."""
        return None

    def estimate(self, arguments: Mapping[str, Any]) -> Estimate | None:
        """What one call would use, found without making it."""
        return None

    def saving(self, sample: Sequence[Mapping[str, Any]], calls: int, *, has_all_cells: bool) -> float:
        """USD by which `calls` calls like the sample's cost less together than their estimates add up to."""
        return 0.0

    def remote(self, setup: Setup) -> Callable[[RemoteWork], None] | None:
        """A function that makes all the missing calls together, in place of `make_call`'s."""
        return None

    def collector(self, setup: Setup) -> Callable[[RemoteWork], None] | None:
        """What `remote` would give if it were turned on, to cancel what an earlier run handed over."""
        return None


class CommonOptions(TypedDict, total=False):
    """The fields of every builder, as keyword arguments. Any field of a builder file may be a reference."""

    description: str
    """A note for readers."""
    dtypes: Mapping[str, str]
    """A pandas or Arrow type, or `artifact_string`, for some columns."""
    nthreads: int | str | None
    """Calls in flight."""
    cache: Cache | None
    """Which equal calls are reused: this row's, any table's, or none."""
    when: str | None
    """A cell, such as `"{keep}"`. Where it is false or null, no call is made and the cell is null."""
    keep_answers: bool
    """A row whose own inputs are unchanged keeps its answer, whatever became of the prompt or the model."""
    retries: int | str
    """More tries after a failure."""
    dependencies: str | Sequence[str]
    """More tables to record as lineage."""
    cpus: float
    """CPUs for each Ray worker."""
    gpus: float
    """GPUs for each Ray worker."""
