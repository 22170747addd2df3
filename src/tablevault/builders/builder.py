"""A builder file made ready to run: its fields resolved and checked, and its inputs parsed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice, product, starmap
from typing import Any

from pydantic import ValidationError

from tablevault.builders.code import BuilderCode, find_built_in
from tablevault.builders.earlier_releases import DEFAULT_READERS
from tablevault.builders.expanding import Earlier
from tablevault.builders.python.own_packages import OwnPackages, find_own_packages
from tablevault.builders.references import syntax
from tablevault.builders.references.resolve import NoMatchError, Resolver, Use
from tablevault.builders.references.syntax import escape_all, parse_text, parse_value
from tablevault.builders.registry import builder_type
from tablevault.builders.spec import ALL_COLUMNS, FEATURES, BuilderSpec, Cache, Cascade, ReturnType, split_off
from tablevault.builders.types import CheckedQuery, ColumnBuilder, IndexBuilder, SQLBuilder, located_query
from tablevault.errors import BuilderError, FieldError, TableReferenceError, nearest, suggest, warn
from tablevault.formats.yaml_file import BuilderFile, Place
from tablevault.values import hashing
from tablevault.values.convert import check_column_names
from tablevault.values.dtypes import parse_dtype
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.records import Record
from tablevault.values.text import as_json, shorten

INDEX_PREFIX = "gen_"
_MOST_SPELLINGS = 64
_WHOLE = ("dataframe", "generator")
"""The return types with which one call makes every row."""


class Input(Record, frozen=True):
    name: str
    place: tuple[str, ...]
    part: syntax.Part

    @property
    def field(self) -> str:
        return ".".join(self.place)


class Builder(Record, frozen=True, dict=True):
    file: BuilderFile
    spec: BuilderSpec
    is_index: bool
    inputs: list[Input]
    code: BuilderCode | None
    return_type: ReturnType
    cache: Cache
    field_uses: list[tuple[str, Use]]
    """The sources of the fields that are not inputs."""
    when: Input | None = None
    query: CheckedQuery | None = None
    cascade: Cascade | None = None
    helpers: Sequence[tuple[BuilderCode, bool]] = ()
    """As `BuilderSpec.helpers`."""

    @property
    def codes(self) -> list[BuilderCode]:
        return [*([self.code] if self.code else []), *(code for code, _ in self.helpers)]

    @property
    def row_inputs(self) -> list[Input]:
        """All that is resolved for each row: its inputs, and its condition."""
        return [*self.inputs, self.when] if self.when else self.inputs

    @property
    def row_references(self) -> list[Input]:
        """`row_inputs`, and the features that its cascade names, which no call reads."""
        if self.cascade and self.cascade.options.features:
            return [*self.row_inputs, Input(FEATURES[-1], FEATURES, self.cascade.features)]
        return self.row_inputs

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def columns(self) -> list[str]:
        return self.spec.changed_columns

    @property
    def is_whole(self) -> bool:
        """Whether one call makes every row."""
        return self.return_type in _WHOLE

    @property
    def is_free(self) -> bool:
        return self.spec.is_free() or bool(self.code and self.code.info.built_in)

    @property
    def has_users_code(self) -> bool:
        return any(not code.info.built_in for code in self.codes)

    @property
    def artifact_columns(self) -> list[str]:
        return [name for name, dtype in self.spec.dtypes.items() if parse_dtype(dtype).is_artifact]

    @property
    def keywords(self) -> set[str]:
        parts = (part for each in self.row_references for part in syntax.walk(each.part))
        return {part.name for part in parts if isinstance(part, syntax.Keyword)}

    @cached_property
    def own_packages(self) -> OwnPackages | None:
        """The user's own code outside the vault that its function imports, as that is now."""
        imports = [name for code in self.codes for name in code.reached_imports]
        return find_own_packages(imports) if self.codes else None

    def pool(self, table_id: str, columns: Sequence[str] | None = None) -> str:
        """The hash of its fingerprint and scope. Only calls in one pool can stand in for each other.

        With `columns`, the pool that it would have if its columns had those names.
        """
        return self._pool(table_id, columns or self.columns, plain(self.spec.fingerprint()))

    def equivalent_pools(self, table_id: str, columns: Sequence[str]) -> list[str]:
        """Its pool, its earlier ones, and those with `0` written as `0.0` or the reverse."""
        spellings = [plain(each) for each in (self.spec.fingerprint(), *self.spec.earlier_fingerprints())]
        if self.spec.json_fields:
            choices = (starmap(self._field_spellings, fields) for fields in spellings)
            spellings = [list(each) for fields in choices for each in product(*fields)]
        return [self._pool(table_id, columns, each) for each in spellings]

    def _field_spellings(self, name: str, value: Any) -> list[list[Any]]:
        return [[name, each] for each in (_spellings(value) if name in self.spec.json_fields else [value])]

    def _pool(self, table_id: str, columns: Sequence[str], fields: Any) -> str:
        kind = "function" if self.code else self.spec.builder_type
        code: Any = self.code and self.code.info.fingerprint
        code = code or [each.info.fingerprint for each, counts in self.helpers if counts] or None
        artifacts = [self.columns.index(name) for name in self.artifact_columns]
        # A whole result, and one with files in it, are recorded already matched to the columns.
        is_placed = self.is_whole or artifacts
        call = [kind, self.spec.revision, code, fields, self.return_type, sorted(artifacts)]
        names = list(columns) if is_placed else None if self.cache == "shared" else sorted(columns)
        return hashing.digest([call, None if self.cache == "shared" else table_id, names])

    def settings(self) -> dict[str, Any]:
        """The fields as they were resolved, apart from the inputs."""
        skipped = {"builder_type", "changed_columns", "when", *self.spec.input_fields}
        return as_json(plain(self.spec.model_dump(exclude=skipped, exclude_unset=True, by_alias=True)))  # type: ignore[no-any-return]


def _spellings(value: Any) -> list[Any]:
    """The value, and then the same with its whole numbers written in the other way: `0` or `0.0`."""
    if type(value) is dict:
        choices = product(*map(_spellings, value.values()))
        return [dict(zip(value, each, strict=True)) for each in islice(choices, _MOST_SPELLINGS)]
    if type(value) is int and abs(value) < 2**53:
        return [value, float(value)]
    return [value, int(value)] if type(value) is float and value.is_integer() else [value]


@contextmanager
def located(file: BuilderFile, *place: str | int) -> Iterator[None]:
    """Give errors the file and line that they come from."""
    try:
        yield
    except FieldError as error:
        raise file.error(str(error), *(error.place or place)) from error.__cause__
    except TableReferenceError as error:
        raise file.error(str(error), *place, kind=TableReferenceError) from None


def type_of(file: BuilderFile) -> type[BuilderSpec]:
    """The builder type that a file names, or the base class if it names none."""
    with located(file):
        return builder_type(file.fields["builder_type"]) if "builder_type" in file.fields else BuilderSpec


def is_index_file(file: BuilderFile) -> bool:
    return issubclass(type_of(file), IndexBuilder | SQLBuilder) or file.name.startswith(INDEX_PREFIX)


def load_builder(
    file: BuilderFile, resolver: Resolver, modules: Mapping[str, str], earlier: Earlier = dict
) -> Builder:
    """Raises `BuilderError` or `TableReferenceError`, with the file and line."""
    if "builder_type" not in file.fields:
        typo = next((key for key in file.fields if nearest(key, ["builder_type"])), None)
        hint = f' (is "{typo}" meant?)' if typo else ""
        raise file.error(f'the field "builder_type" is missing{hint}', typo or "")
    kind = type_of(file)
    fields, uses = _resolve_fields(file, kind, resolver)
    try:
        spec = kind.model_validate(fields)
    except ValidationError as error:
        raise _field_error(file, error) from None
    except TypeError as error:  # a plug-in that leaves out make_call
        raise file.error(str(error), "builder_type") from None
    spec = without_reader(spec, modules)
    inputs = []
    for place, value in spec.inputs().items():
        with located(file, *place):
            is_text = place[0] in kind.text_fields and isinstance(value, str)
            inputs.append(Input(place[-1], place, parse_text(value) if is_text else parse_value(value)))
    for name in spec.dependencies:
        with located(file, "dependencies"):
            resolver.uses.clear()
            resolver.check(parse_value(f"<<{name}>>"))
            uses += [("dependencies", use) for use in resolver.uses]

    query = None
    if isinstance(spec, SQLBuilder):
        with located(file, "query"), located_query(file):
            query = CheckedQuery(spec, resolver.find, earlier)
            spec = spec.model_copy(update={"changed_columns": query.columns, "primary_key": query.key})
    with located(file, "when"):
        when = None if spec.when is None else Input("when", ("when",), parse_value(spec.when))
    is_index = is_index_file(file)
    if isinstance(spec, ColumnBuilder) and not is_index:
        spec = spec.with_built_in_defaults(modules)
    with located(file):
        code, helpers = spec.code(modules), spec.helpers(modules)
        returns = _return_type(spec, inputs, when, is_index)
        _check_columns(spec, is_index)
    cache = "never" if code and code.reads_files else spec.cache or ("never" if is_index else "row")
    if spec.keep_answers and (query or (returns in _WHOLE and not is_index)):
        raise file.error("keep_answers needs a call for each row", "keep_answers")
    with located(file, *FEATURES):
        cascade = _load_cascade(spec, inputs, cache)
    return Builder(file, spec, is_index, inputs, code, returns, cache, uses, when, query, cascade, helpers)


def _resolve_fields(
    file: BuilderFile, kind: type[BuilderSpec], resolver: Resolver
) -> tuple[dict[str, Any], list[tuple[str, Use]]]:
    known = {info.alias or name: info for name, info in kind.model_fields.items()}
    fields, uses = {}, []
    for written, value in file.fields.items():
        name = "nthreads" if written == "n_threads" else written
        if name not in known:
            raise file.error(f'{kind.__name__} has no field "{written}".{suggest(written, known)}', written)
        if name in fields:
            raise file.error("nthreads and n_threads are one field; give it once", written)
        is_mapping = name == "arguments" and isinstance(value, str)
        if name in (*kind.input_fields, "when") and not is_mapping:
            fields[name] = value
            continue
        with located(file, written):
            resolver.uses.clear()
            try:
                if name == "dependencies":
                    value = _without_brackets(value)
                value, kept = split_off(value, kind.kept_keys.get(name))
                part = parse_value(value)
                if syntax.reads_self(part):
                    allowed = ", ".join(kind.input_fields) or "inputs"
                    message = f"{written} is the same for all rows, so it cannot use self"
                    raise TableReferenceError(f"{message}; only {allowed} can")
                value = resolver.constant(part, unwrap=True)
                fields[name] = escape_all(value) if is_mapping else value | kept if kept else value
            except NoMatchError as error:
                if name != "nthreads":
                    raise
                warn(f"{file.where(written)}: {error}, so nthreads has its default")
            uses += [(name, use) for use in resolver.uses]
    return {name: value for name, value in fields.items() if value is not None}, uses


def _without_brackets(names: Any) -> Any:
    """`<<docs>>` in `dependencies` names the table, as `docs` does."""
    if isinstance(names, list):
        return [_without_brackets(name) for name in names]
    part = parse_value(names)
    if isinstance(part, syntax.Reference) and not part.columns and "<<" not in part.text[2:]:
        return part.text[2:-2]
    return names


def _field_error(file: BuilderFile, error: ValidationError) -> Exception:
    problem = error.errors()[0]
    place: Place = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return file.error(str(cause), *(cause.place or place))
    if problem["type"] == "missing":
        return file.error(f'the field "{".".join(map(str, place))}" is missing', *place)
    if cause is not None:
        return file.error(f"{place[0]}: {cause}" if place else str(cause), *place)
    if place[:1] == ("nthreads",) and "n_threads" in file.fields:
        place = ("n_threads",)
    wanted = problem["msg"].replace("Input should", "it must").replace("List should", "it must")
    hint = "; put it in quotes" if problem["type"] == "string_type" and problem["input"] is not None else ""
    name = place[0] if place else "a field"
    return file.error(f"{name} has the value {shorten(problem['input'])}, but {wanted}{hint}", *place)


def _return_type(spec: BuilderSpec, inputs: list[Input], when: Input | None, is_index: bool) -> ReturnType:
    varying = [each for each in inputs if syntax.varies(each.part)]
    if when and is_index:
        raise FieldError("an index builder cannot have when; filter its rows with a query", "when")
    if when and isinstance(spec.when, str) and not isinstance(when.part, syntax.Reference):
        message = f"when is one reference to a true or false cell, such as {{keep}}, not {shorten(spec.when)}"
        raise FieldError(f"{message}. For a comparison, make a column of it, or filter with where", "when")
    if is_index:
        for each in inputs:
            if syntax.reads_self(each.part):
                raise FieldError("an index builder makes the rows, so it cannot read self", *each.place)
        if getattr(spec, "return_type", None) in ("row-wise", "batch"):
            raise FieldError("an index builder's return_type is dataframe or generator", "return_type")
        return "generator" if spec.call_type(False) == "generator" else "dataframe"
    return_type = spec.call_type(bool(varying or when))
    if when and return_type in _WHOLE:
        message = f"when needs a call for each row, but return_type {return_type} is one for all"
        raise FieldError(message, "when")
    if varying and return_type in _WHOLE:
        message = f"it depends on the current row, but return_type {return_type} is one call for all rows"
        raise FieldError(f"{varying[0].name}: {message}; use row-wise or batch", *varying[0].place)
    if return_type == "batch" and not varying:
        message = "a batch needs an input that depends on the current row, such as <<docs.text[self.key]>>"
        raise FieldError(message, "return_type")
    return return_type


def _check_columns(spec: BuilderSpec, is_index: bool) -> None:
    columns = spec.changed_columns
    try:
        check_column_names(columns)
    except UnstorableError as error:
        raise FieldError(str(error), "changed_columns") from None
    for name in ("primary_key", "keep_old", "column_order"):
        if getattr(spec, name) and not is_index:
            raise FieldError(f"only the index builder can have {name}", name)
    if spec.keep_old and not spec.primary_key:
        raise FieldError("keep_old needs a primary_key, to tell which rows are old", "keep_old")
    if len(set(spec.primary_key)) < len(spec.primary_key):
        raise FieldError("primary_key names a column twice", "primary_key")
    if is_index and columns == [ALL_COLUMNS]:
        if any(parse_dtype(dtype).is_artifact for dtype in spec.dtypes.values()):
            raise FieldError("a builder with artifacts must list its columns", "changed_columns")
        return
    for field in ("primary_key", "dtypes"):
        for name in getattr(spec, field):
            if name not in columns:
                message = f'{field} names "{name}", which is not in changed_columns.'
                raise FieldError(message + suggest(name, columns), field, name)


def only_index(builders: list[Builder], label: str) -> Builder:
    """The one index builder, after checking that each column has one builder."""
    indexes = [builder for builder in builders if builder.is_index]
    if not indexes:
        raise BuilderError(f"{label} has no index builder; add a file with builder_type: IndexBuilder")
    index, *others = indexes
    if others:
        message = f"{index.name}.yaml is the index builder already; keep one"
        raise others[0].file.error(message, "builder_type")
    if index.columns == [ALL_COLUMNS] and len(builders) > 1:
        message = f'list the columns in place of "{ALL_COLUMNS}", so that other builders can use them'
        raise index.file.error(message, "changed_columns")
    makers: dict[str, str] = {}
    for builder in builders:
        for name in builder.columns:
            if makers.setdefault(name, builder.name) != builder.name:
                message = f'column "{name}" is made by {makers[name]}.yaml too; each column has one builder'
                raise builder.file.error(message, "changed_columns")
    return index


def _load_cascade(spec: BuilderSpec, inputs: list[Input], cache: Cache) -> Cascade | None:
    if (found := spec.cascade_over()) is None:
        return None
    options, choices = found
    if cache == "never":
        raise FieldError("a cascade learns from recorded answers, so it cannot have cache: never", "cascade")
    if options.features:
        part = parse_value(options.features)
        if not syntax.varies(part):
            rule = "features must give each row's own text or vector, as <<docs.text[self.key]>> does"
            raise FieldError(f"{rule}, but {shorten(options.features)} is the same for all rows")
    else:
        texts = (each.part for each in inputs if each.place[0] in spec.text_fields)
        varying = [part for text in texts for part in syntax.pieces(text) if syntax.varies(part)]
        if not varying:
            message = "a cascade's classifier reads the row's text in the prompt, and this prompt has none."
            way_out = "Name a text or a vector in features, such as <<docs.text[self.key]>>"
            raise FieldError(f"{message} {way_out}", "cascade")
        part = syntax.Text(tuple(piece for each in varying for piece in (syntax.Literal("\n"), each))[1:])
    return Cascade(options, choices, part)


def without_reader(spec: BuilderSpec, modules: Mapping[str, str]) -> BuilderSpec:
    """A stored builder may name a reader. It runs with the only one that there is."""
    if not isinstance(spec, ColumnBuilder) or "reader" not in spec.arguments:
        return spec
    found = find_built_in(modules, spec.code_module, spec.python_function, spec.is_custom)
    if found is None or f"{found.module}.{found.name}@1" not in DEFAULT_READERS:
        return spec
    arguments = {name: value for name, value in spec.arguments.items() if name != "reader"}
    return spec.model_copy(update={"arguments": arguments})
