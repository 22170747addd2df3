"""What is needed only to open the vaults of releases 0.1 and 0.2.0, and to reuse their calls.

In those releases the built-in functions that read files had revision 1, and an argument `reader`.
Reader 1 misread documents and merged cells. Reader 2 gave today's text, except that both readers
took most text that is not Unicode for Windows-1252.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tablevault.builders.code import BuilderCode
from tablevault.errors import ArgumentError, FormatError
from tablevault.formats import limits, yaml_file
from tablevault.formats.decoding import encoding_of
from tablevault.formats.documents.files import HTML_SUFFIXES, PARSED_SUFFIXES, is_plain_text
from tablevault.formats.tables.files import format_of, unpacked
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import SELF, BuilderInfo, CodeInfo
from tablevault.store.store import Store
from tablevault.store.watching import Watch, list_files
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact
from tablevault.values.records import Record

DEFAULT_READERS = {
    "documents.extract_text@1": 1,
    "documents.extract_pages@1": 2,
    "table_generation.create_data_table_from_csv@1": 1,
    "table_generation.create_data_table_from_file@1": 1,
    "ingesting.table_files@1": 2,
}
"""The reader of a builder that named none, by the fingerprint that its function had."""
_REASONING = r"^\s*(<think>|<thought>|\[THINK\]|<\|channel\|>)"
_ENCODING_DOUBT = 'the encoding of {} (if its stored text is right, ingest it with encoding="cp1252" first)'
_MISREAD_MARKUP = re.compile(
    rb"<\w[^<>]{0,999}\shidden[\s=/>]|display\s*:\s*none|8859-8-i|windows-874|gb2312|ks_c_5601|s(?:hift_)?jis",
    re.I,
)


def earlier_code(code: BuilderCode | None) -> BuilderCode | None:
    """A function that reads documents, as its earlier calls were recorded. None for any other."""
    if code is None or not code.info.built_in or code.reads_files:
        return None
    info = code.info.but(fingerprint=f"{code.info.module}.{code.info.function}@1")
    return code.but(info=info) if had_readers(info) else None


def reader_2_arguments(code: CodeInfo) -> list[dict[str, int]]:
    """Each way in which the arguments of an earlier call could ask for reader 2."""
    is_default = DEFAULT_READERS[f"{code.module}.{code.function}@1"] == 2
    return [{"reader": 2}, {}] if is_default else [{"reader": 2}]


def had_readers(code: CodeInfo) -> bool:
    return code.fingerprint in DEFAULT_READERS


def has_misread_encoding(document: object) -> bool:
    """Whether an earlier release may have decoded this document wrongly. It is given by its path."""
    if not isinstance(document, str):
        return False
    is_decoded = is_plain_text(document) or document.lower().endswith((*HTML_SUFFIXES, ".eml"))
    return is_decoded and _has_other_encoding(Path(document))


def has_misread_markup(document: object) -> bool:
    """Whether this page or email has hidden text, or a charset that an earlier release may have ignored."""
    if isinstance(document, str) and document.lower().endswith((*HTML_SUFFIXES, ".eml")):
        with suppress(OSError):
            return bool(_MISREAD_MARKUP.search(Path(document).read_bytes()))
    return False


class Misreading(Record, frozen=True):
    reason: str
    refresh_mends: bool


def find_misreading(store: Store, instance: Instance, builder: BuilderInfo) -> Misreading | None:
    """Why the cells of a builder that `had_readers` may be wrong, or None if they cannot be."""
    assert builder.code is not None
    arguments = yaml_file.stored_arguments(instance.builder_texts()[builder.name])
    is_reader_1 = (arguments.get("reader") or DEFAULT_READERS[builder.code.fingerprint]) != 2
    try:
        if builder.code.module == "documents":
            paths = _documents(store, instance, builder, arguments.get("document"))
            causes = _in_documents(paths, is_reader_1)
        else:
            causes = _in_tables(instance, builder, arguments.get("options"), is_reader_1)
        cause = next(causes, None)
    except (FormatError, FileNotFoundError):
        cause = "its documents, which can no longer be checked"
    if cause is None:
        return None
    reason = f"an earlier release may have misread {cause}"
    if arguments.get("mode", "replace") == "replace":
        return Misreading(reason, refresh_mends=True)
    # Files whose rows were added to the table are not read a second time.
    return Misreading(f'{reason}: to read it again, ingest with mode="replace"', refresh_mends=False)


def query_mentions(builder: BuilderInfo, name: str) -> bool:
    """Whether the name is a word of the builder's query."""
    word = re.escape(name.replace('"', '""'))
    return bool(re.search(rf"(?<!\w){word}(?!\w)", builder.settings.get("query", ""), re.IGNORECASE))


def misread_by_query(builder: BuilderInfo, source: Instance) -> list[str]:
    """The columns of `source` that an earlier release's query may have taken for text, or for each other."""
    if builder.trace is None or builder.trace.revision:
        return []
    spellings = Counter(name.lower() for name in source.info.columns)
    schema = source.info.schema
    doubtful = (each.name for each in schema if each.encoding == "json" or spellings[each.name.lower()] > 1)
    return [name for name in doubtful if query_mentions(builder, name)]


def _documents(store: Store, instance: Instance, builder: BuilderInfo, written: Any) -> Iterator[Any]:
    """The cells of the columns that its `document` read, with artifacts as their paths."""
    field = (builder.name, "arguments.document")
    edges = [edge for edge in instance.info.lineage if (edge.builder, edge.field) == field]
    for edge in edges:
        source = instance if edge.table == SELF else instance_by_id(store, edge.instance_id or "")
        if source is None or source.archived:
            raise FileNotFoundError(edge.instance_id)
        # A key, such as file_name, is among the columns that an edge read to find the row.
        names = [each.name for each in source.artifact_columns if each.name in edge.columns]
        for name in names or edge.columns.keys() & source.info.columns.keys():
            for cell in source.column(name).values():
                yield cell.path if type(cell) is Artifact else cell
    if not edges:
        yield written


def _in_documents(paths: Iterator[Any], is_reader_1: bool) -> Iterator[str]:
    for path in (Path(each) for each in paths if isinstance(each, str)):
        if is_reader_1 and path.suffix.lower() in PARSED_SUFFIXES:
            yield f"documents such as {path.name} (it read 10³ as 103, and slides as null)"
        elif has_misread_encoding(str(path)):
            yield _ENCODING_DOUBT.format(path.name)
        elif has_misread_markup(str(path)):
            yield f"the hidden text or the charset of {path.name}"


def _in_tables(instance: Instance, builder: BuilderInfo, options: Any, is_reader_1: bool) -> Iterator[str]:
    given = options if isinstance(options, dict) else {}
    for source in (each for each in instance.info.sources if each.builder == builder.name):
        watch = Watch(instance.locate(source.path), source.folder, files=source.files)
        try:
            paths = list(list_files(watch).values())
        except ArgumentError:  # they are gone, and only their names tell
            paths = list(source.files or [source.path])
        for path in map(Path, paths):
            format = format_of(path, given.get("format")) or "csv"
            is_decoded = format not in ("excel", "parquet") and not given.get("encoding")
            if format == "excel" and is_reader_1:
                yield f"the merged cells of {path.name}"
            elif is_decoded and _has_other_encoding(path):
                yield _ENCODING_DOUBT.format(path.name)


def _has_other_encoding(path: Path) -> bool:
    """Whether a file, which may be compressed, is in an encoding that the earlier releases could not tell."""
    try:
        with unpacked(path, "csv", limits.file_size(path, limits.MAX_TABLE_BYTES, path.name)) as content:
            encoding = encoding_of(limits.read_bytes(content, limits.MAX_TABLE_BYTES, path.name))
    except ArgumentError:
        return False
    return encoding is not None and not encoding.startswith(("utf", "cp1252"))


def wrong_answers(store: Store, instance: Instance, builder: BuilderInfo) -> Iterator[str]:
    """Why a model's cells that an earlier release made may be wrong. A refresh mends each."""
    if not instance.info.packages.get("tablevault-engine", "").startswith(("0.1.", "0.2.")):
        return
    if builder.type == "EmbeddingBuilder" and str(builder.settings.get("model")).startswith("local/"):
        yield f"an earlier release may have cut long texts, or pooled wrongly, in {builder.name}"
    if builder.type != "LLMBuilder":
        return
    for edge in instance.info.lineage:
        if edge.builder == builder.name and edge.field in ("prompt", "system"):
            source = instance_by_id(store, edge.instance_id or instance.info.id)
            files = [each.name for each in source.artifact_columns] if source else []
            if not edge.columns.keys().isdisjoint(files):
                yield f"an earlier release sent the path of {edge.reference}, and not the file"
    info = instance.info.columns.get(builder.columns[0])
    if info and "string" in info.type and not builder.settings.keys() & {"choices", "schema"}:
        slices = instance.stored(info.name).slices()
        if any(pc.any(pc.match_substring_regex(each.array, _REASONING)).as_py() for each in slices):
            yield f"an earlier release left a model's reasoning in {info.name}"
