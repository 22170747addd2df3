"""What a table's earlier ingests left on record, and whether more rows may join it."""

from collections.abc import Sequence

from tablevault.builders.functions.registry import BUILT_INS
from tablevault.errors import advising
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME
from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo
from tablevault.values.plain import UnstorableError


def reads_files(builder: BuilderInfo) -> bool:
    code = builder.code
    built_in = BUILT_INS.get(code.module, {}).get(code.function) if code and code.built_in else None
    return bool(built_in and (built_in.path_argument or built_in.reads_documents))


def is_ingested(instance: Instance) -> bool:
    """Whether its rows came from outside, and not from a query or a function."""
    return all(reads_files(each) for each in instance.info.builders if each.index)


def check_can_join(previous: Instance | None, key: Sequence[str], mode: str, *, is_folder: bool) -> None:
    """Raise `UnstorableError` unless rows with this key can be appended or upserted."""
    if mode == "upsert" and not key:
        raise advising(
            UnstorableError('mode="upsert" needs a primary_key, to tell which rows to change'), "primary_key"
        )
    if previous is None:
        return
    info = previous.info
    if not is_ingested(previous):
        raise UnstorableError(
            f"its rows are made by a builder, which would undo the {mode}. "
            "Add the rows to the table that it is built from, then refresh."
        )
    has_documents = info.primary_key == (FILE_NAME,) and set(info.columns) == {
        FILE_NAME,
        ARTIFACT_NAME,
        "text",
    }
    has_documents &= len(info.builders) == 2 and all(map(reads_files, info.builders))
    if is_folder != has_documents:
        kinds = ("rows of a table", "a folder of documents")
        raise UnstorableError(
            f"it holds {kinds[has_documents]}, which {kinds[is_folder]} cannot join. "
            "Ingest into another table."
        )
    if computed := [
        name for each in info.builders if not each.index for name in each.columns if not is_folder
    ]:
        raise UnstorableError(
            f'its column "{computed[0]}" is computed, and an ingest would not compute it for the new rows. '
            "Keep the rows in a table of their own, and build the computed columns on that."
        )
    if tuple(key) != info.primary_key:
        has = f"the primary key ({', '.join(info.primary_key)})" if info.primary_key else "no primary key"
        raise UnstorableError(
            f'it has {has}, which mode="{mode}" cannot change. Leave primary_key out, or ingest all the '
            "rows again with the new one."
        )
