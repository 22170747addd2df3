"""Tell whether an instance is stale, and why. No user code runs, and pandas is seldom loaded."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import numpy as np

from tablevault.builders import earlier_releases, outside
from tablevault.builders.code import find_code
from tablevault.builders.folders import read_modules
from tablevault.builders.python.own_packages import edited_origin, find_own_packages
from tablevault.errors import ArgumentError, FieldError, FormatError, NotFoundError, TableVaultError, counted
from tablevault.store import names
from tablevault.store.earlier_releases import first_seen
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.lookup import find_selected, find_table, last_rejected
from tablevault.store.notes import NoteKind
from tablevault.store.records import COPY_FIELD, QUERY_FIELD, SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.store.store import Store
from tablevault.store.watching import has_changed
from tablevault.values import hashing
from tablevault.values.column import Column
from tablevault.values.records import Mutable


class Staleness(Mutable):
    reasons: list[str] = []
    """Why it is stale."""
    doubts: list[str] = []
    """What could not be checked, because it is gone."""


class Inspector:
    def __init__(self, store: Store, *, may_write: bool = False) -> None:
        """With `may_write`, it records the users' packages that it sees for the first time."""
        self._store, self._may_write = store, may_write
        self._findings: dict[str, Staleness] = {}

    @cached_property
    def modules(self) -> dict[str, str]:
        return self._store.between_commits(lambda: read_modules(self._store.layout.code))

    @cached_property
    def observers(self) -> set[str]:
        """The ids of the tables that read the vault's activity in a metadata table, directly or not."""
        catalog, found = self._store.catalog, set[str]()
        infos = (catalog.latest(t.id, each) for t in catalog.tables() for each in catalog.versions(t.id))
        edges = [(info.table_id, edge) for info in infos if info for edge in info.lineage]
        more = {own for own, edge in edges if _is_activity(edge.table)}
        while more:
            found |= more
            more = {own for own, edge in edges if edge.table_id in found} - found
        return found

    def digest_of_others(self, info: InstanceInfo, name: str, frame: Callable[[str], Column]) -> str:
        """A digest of what an instance reads in a metadata table, without the rows that a refresh adds."""
        ids = frame("table_id").values()
        skipped = {info.table_id, *self.observers} if _is_activity(name) else set()
        if names.normal(name) == names.normal("_operations"):  # a background refresh has no table
            kinds = zip(ids, frame("kind").values(), strict=True)
            ids = [info.table_id if kind == "refresh" and not each else each for each, kind in kinds]
        rows = np.flatnonzero([each not in skipped for each in ids])
        read = sorted(_columns_read(info, name))
        return hashing.digest([len(rows), [frame(column).take(rows).digest for column in read]])

    def _check_metadata(self, info: InstanceInfo) -> Iterator[str]:
        for name in metadata_read(info):
            from tablevault.reads.metadata import metadata_frame

            read = _columns_read(info, name)
            now = metadata_frame(self._store, name, {*read, "table_id", "kind"}).columns
            if read and all(now[column].digest == digest for column, digest in read.items()):
                continue
            if (info.metadata or {}).get(name) != self.digest_of_others(info, name, now.__getitem__):
                yield f'"{name}" has changed'

    def upstream(self, instance: Instance) -> Iterator[tuple[Edge, Instance | NotFoundError]]:
        """What each reference to another table would read now."""
        store = self._store.for_reader(instance.info.version)
        kept = instance.info.index if instance.info.keeps_rows else None
        for edge in instance.info.lineage:
            is_fixed = edge.field == COPY_FIELD or (kept and edge.builder == kept.name)
            if edge.table_id and edge.table_id != instance.table.id and not is_fixed:
                try:
                    yield edge, find_selected(store, find_table(store, edge.table), edge.selector)
                except NotFoundError as error:
                    yield edge, error

    def staleness(self, instance: Instance) -> Staleness:
        """As `inspect`, but once for each instance."""
        if instance.info.id not in self._findings:
            self._findings[instance.info.id] = self.inspect(instance)
        return self._findings[instance.info.id]

    def above(self, instance: Instance) -> list[Instance]:
        """What an instance would be made from now, however far up."""
        seen, waiting = {instance.info.id: instance}, [instance]
        while waiting:
            for edge, now in self.upstream(waiting.pop()):
                if isinstance(now, Instance) and now.info.id not in seen and edge.selector != now.info.id:
                    waiting.append(seen.setdefault(now.info.id, now))
        return list(seen.values())[1:]

    def stale_above(self, instance: Instance) -> list[str]:
        return sorted({each.table.name for each in self.above(instance) if self.staleness(each).reasons})

    def inspect(self, instance: Instance) -> Staleness:
        info, staleness = instance.info, self.changed_sources(instance)
        staleness.reasons += [*self._check_metadata(info), *_own_corrected_inputs(instance)]
        for builder in info.builders:
            self._check_code(instance, builder, staleness)
            staleness.reasons += earlier_releases.wrong_answers(self._store, instance, builder)
            staleness.reasons += _outside(instance, builder)
            if builder.trace:
                staleness.reasons += self._query_changes(instance, builder)
        if info.builders and info.corrections != instance.table.corrections:
            staleness.reasons.append("its corrections have changed")
        staleness.reasons += [str(note) for note in info.typed_notes if note.kind is NoteKind.LEFT_OUT]
        rejected = last_rejected(self._store, instance.table) if info.builders and not info.aside else None
        is_its_own = rejected and rejected.info.version == names.rejected_version(info.version)
        if rejected and is_its_own and not staleness.reasons and self.staleness(rejected).reasons:
            staleness.reasons.append("what its rejected write read has changed")
        if info.unjoined:
            staleness.reasons.append("it was executed in two vaults, whose calls a refresh joins")
        if info.unsettled:
            staleness.reasons.append("rows were forgotten, which may change what its builders make")
        if info.status == "partial":
            staleness.reasons.append(f"it is partial, with {info.failed:,} cells failed or not made")
        elif info.failed:
            staleness.reasons.append(f"it has {counted(info.failed, 'failed cell')}")
        return Staleness(list(dict.fromkeys(staleness.reasons)), list(dict.fromkeys(staleness.doubts)))

    def changed_sources(self, instance: Instance) -> Staleness:
        """Of the tables that it reads, and the files that it ingested."""
        staleness, changed = Staleness(), dict[str, list[str]]()
        for edge, now in self.upstream(instance):
            if isinstance(now, NotFoundError):
                staleness.doubts.append(f'its source "{edge.table}" is gone')
                continue
            is_other = edge.instance_id != now.info.id
            then = instance_by_id(self._store, edge.instance_id or "") if is_other else None
            is_resized = then is not None and then.info.rows != now.info.rows
            if columns := _changed_columns(edge, now, is_resized=is_resized):
                changed.setdefault(now.table.name, []).extend(columns)
        for name, columns in changed.items():
            staleness.reasons.append(f'"{name}" has changed ({", ".join(dict.fromkeys(columns))})')
        for source in instance.info.sources:
            path = instance.locate(source.path)
            try:
                if has_changed(source, path):
                    staleness.reasons.append(f"{'files in' if source.folder else 'the file'} {path} changed")
            except ArgumentError:
                staleness.doubts.append(f"its source {path} is gone")
        return staleness

    def _query_changes(self, instance: Instance, builder: BuilderInfo) -> Iterator[str]:
        """Why a query may mean something else now, though the columns that it read are the same."""
        gained = []
        for edge, now in self.upstream(instance):
            if (edge.builder, edge.field) == (builder.name, QUERY_FIELD) and isinstance(now, Instance):
                if names := earlier_releases.misread_by_query(builder, now):
                    yield f'an earlier release may have misread "{edge.table}" ({", ".join(names)})'
                if now.info.id != edge.instance_id:
                    unread = (name for name in now.info.columns if name not in edge.columns)
                    mentioned = (name for name in unread if earlier_releases.query_mentions(builder, name))
                    gained += [((edge.table, edge.selector), name) for name in mentioned]
        if gained:
            yield from _meaning_changes(self._store, instance, builder, gained)

    def _check_code(self, instance: Instance, builder: BuilderInfo, staleness: Staleness) -> None:
        codes, imports = [*filter(None, [builder.code]), *builder.helpers], list[str]()
        for code in codes:
            name = f"{code.module}.{code.function}"
            try:
                now = find_code(self.modules, code.module, code.function, code.is_custom)
            except FieldError:
                now = None
            if now and now.info.built_in and earlier_releases.had_readers(code):
                if found := earlier_releases.find_misreading(self._store, instance, builder):
                    (staleness.reasons if found.refresh_mends else staleness.doubts).append(found.reason)
                return
            if now is None or now.info.fingerprint != code.fingerprint:
                staleness.reasons.append(f"the code of {name} has changed")
                return
            directory = instance.locate(instance.info.working_directory or "")
            if edited := edited_origin(self.modules.get(code.module, ""), directory):
                staleness.reasons.append(f"{' or '.join(edited[1].names)}, which {name} uses, has changed")
            imports += now.reached_imports
        if not codes:
            return
        then = builder.own_code
        folders = [instance.locate(each) for each in then.folders] if then else []
        if (packages := find_own_packages(imports, folders)) is None:
            if then:
                staleness.doubts.append(f"the package that {name} imported from {folders[0]} is not there")
            return
        path, digest = self._store.layout.first_seen(codes[0].fingerprint), packages.digest
        before = then.digest if then else first_seen(path, digest, remember=self._may_write)
        if digest != before:
            staleness.reasons.append(f"{' or '.join(packages.names)}, which {name} imports, has changed")


def _meaning_changes(
    store: Store, instance: Instance, builder: BuilderInfo, gained: list[tuple[tuple[str, str | None], str]]
) -> Iterator[str]:
    """Plan a query again, over tables that have `gained` columns whose names it mentions."""
    from tablevault.builders.references.source import Source
    from tablevault.builders.sql.running import outline
    from tablevault.provenance.sources import finder

    def unread(column: str) -> NoReturn:
        raise NotFoundError("a metadata table is not read to tell whether a table is stale")

    def find(name: str, selector: str | None) -> Source:
        if name.startswith("_"):
            return Source(name, 0, list(_columns_read(instance.info, name)), (), unread)
        return finder(store, instance.info.version)(name, selector)

    try:
        reads = outline(builder.settings[QUERY_FIELD], find).reads
    except TableVaultError as error:
        yield f"its query no longer runs: {error}"
        return
    for table, name in gained:
        if name in reads[table].columns:
            yield f'"{table[0]}" has gained the column "{name}", which changes what its query reads'


def _own_corrected_inputs(instance: Instance) -> Iterator[str]:
    """A correction sets one cell, and leaves the same instance's columns that read it as they were."""
    for edge in instance.info.lineage:
        if edge.table == SELF:
            read = edge.columns.keys() & instance.info.columns.keys()
            if changed := [name for name in _changed_columns(edge, instance) if name in read]:
                yield f"{edge.builder} read {', '.join(changed)} before it was corrected"


def _has_other_digest(instance: Instance, name: str, digest: str) -> bool:
    """Format 1 hashed a long column in another way, and equal cells must not look changed."""
    with suppress(FormatError, FileNotFoundError):
        return name in instance.info.columns and instance.stored(name).has_digest(digest)
    return False


def _changed_columns(edge: Edge, now: Instance, *, is_resized: bool = False) -> list[str]:
    """`is_resized` says that the number of rows has changed, so that no cell need be read to tell."""
    digests = {name: column.digest for name, column in now.info.columns.items()}
    differing = ((name, digest) for name, digest in edge.columns.items() if digests.get(name) != digest)
    changed = [name for name, digest in differing if is_resized or not _has_other_digest(now, name, digest)]
    if edge.whole:
        changed += [name for name in digests if name not in edge.columns]
        if not changed and list(digests) != list(edge.columns):
            return ["the order of its columns"]
    if not changed and edge.primary_key != now.info.primary_key:
        return ["its primary key"]
    return changed


def metadata_read(info: InstanceInfo) -> list[str]:
    """The metadata tables that its builders read, as they named them."""
    return sorted({edge.table for edge in info.lineage if edge.builder and edge.table.startswith("_")})


def _columns_read(info: InstanceInfo, table: str) -> dict[str, str]:
    """The digest of each column that an instance read from a table."""
    return {name: sum_ for edge in info.lineage if edge.table == table for name, sum_ in edge.columns.items()}


def _is_activity(table: str) -> bool:
    """Whether it is a metadata table that every execution adds to."""
    return table.startswith("_") and table.lower() != "_corrections"


def _outside(instance: Instance, builder: BuilderInfo) -> Iterator[str]:
    """The files and environment variables which a builder's calls read by themselves, if they changed."""
    if not builder.outside:
        return
    project = instance.locate(instance.info.working_directory or ".")
    changed = {
        f"the {'file' if read.method == outside.FILE else 'environment variable'} {outside.name_of(read)}"
        for read in outside.outside_reads(instance.origins(builder), instance.layout.segment)
        if (now := outside.reread(read, project)) is None or now.digest != read.digest
    }
    if changed:
        more = f", and so have {len(changed) - 1:,} more" if len(changed) > 1 else ""
        yield f"{min(changed)}, which {builder.name} reads, has changed{more}"
