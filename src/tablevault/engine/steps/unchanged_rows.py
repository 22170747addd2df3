"""Find the rows whose inputs are as they were in the previous instance, without reading those inputs.

A builder stores a hash for each block of rows, of the files and the places in them that its arguments
came from. Where that is the same again, the rows have the same calls, and need no key and no lookup.
"""

import hashlib
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.engine.run import BuilderRun, Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.errors import FormatError
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.calls import Origins, kept_origins
from tablevault.store.parquet import put_table, read_table
from tablevault.values import hashing
from tablevault.values.records import Record

BLOCK_ROWS = 4096


class UnchangedRows(Record, frozen=True):
    mask: NDArray[np.bool_]
    """Each has the position, the call and the cells that it had. None is failed or marked."""
    origins: Origins
    """Of all this instance's rows; the others have none."""


def block_hashes(run: BuilderRun, arguments: Arguments) -> list[bytes | None]:
    """None for a block whose inputs cannot be told. With no key, a call depends on the rows before it."""
    builder, info = run.builder, run.info
    has_scope = info.primary_key or builder.cache == "shared"
    if info.rows <= BLOCK_ROWS or builder.cache == "never" or not has_scope or run.table.has_side_effects:
        return []
    if builder.cascade:  # a prediction depends on the other rows
        return []
    basis = [
        run.pool,
        *(code.info.fingerprint for code, _ in builder.helpers),
        [builder.columns, sorted(builder.spec.dtypes.items()), bool(builder.spec.result_converter())],
        builder.own_packages and builder.own_packages.digest,
    ]
    key = [run.instance.stored(name) for name in info.primary_key]

    def of_block(start: int) -> bytes | None:
        rows = arguments.rows[start : start + BLOCK_ROWS]
        if (inputs := arguments.identity(rows)) is None:
            return None
        facts = [basis, len(rows), inputs, [column.identity(rows) for column in key]]
        return hashlib.sha256(hashing.pack(facts)).digest()[: hashing.KEY_BYTES]

    return [of_block(start) for start in range(0, info.rows, BLOCK_ROWS)]


def put_block_hashes(run: Run, hashes: list[bytes | None]) -> str | None:
    table = pa.table({"inputs": pa.array(hashes, pa.binary())})
    return put_table(run.workspace.objects, table, use_dictionary=False) if any(hashes) else None


def unchanged_rows(
    run: BuilderRun, arguments: Arguments, verdicts: Verdicts, hashes: list[bytes | None]
) -> UnchangedRows | None:
    builder, previous, objects = run.builder, run.previous, run.workspace.objects
    if not any(hashes) or previous is None or previous.info.unjoined or run.job.options.force_execute:
        return None
    before = next((each for each in previous.info.builders if list(each.columns) == builder.columns), None)
    if before is None or not before.blocks or run.records.has_newer(builder, before):
        return None
    columns = [previous.info.columns.get(name) for name in builder.columns]
    if any(each is None or each.encoding == "artifact" for each in columns):
        return None  # an artifact's name depends on the other rows'
    with suppress(FormatError, FileNotFoundError):
        if previous.link_into(objects, previous.info.part(builder.columns, before)):
            then = read_table(objects.find(before.blocks), before.blocks)["inputs"].to_pylist()
            same = [now is not None and [now] == then[at : at + 1] for at, now in enumerate(hashes)]
            mask = np.repeat(same, BLOCK_ROWS)[: run.info.rows]
            marks = [run.workspace.column(each).marks.all() for each in columns if each]
            problems = arguments.problems | (arguments.when.problems if arguments.when else {})
            others = chain(problems, *marks, *verdicts.marks.values())
            mask[[row for row in others if row < len(mask)]] = False
            if mask.any():
                return UnchangedRows(mask, kept_origins(before.calls or "", objects.find, mask))
    return None
