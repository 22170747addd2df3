"""Run an index builder that is a query."""

import warnings

import msgspec

from tablevault.builders.builder import located_query
from tablevault.builders.query_type import Query
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.copying import hold_artifacts
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import ExecutionError, TableVaultWarning
from tablevault.store.calls import Origins
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import Tally
from tablevault.text.wording import counted


def run_query(run: Run, step: Step, query: Query) -> Made:
    builder = step.builder
    with located_query(builder.file):
        result = query.result
    columns = with_dtypes({name: result.columns[name] for name in builder.columns}, builder.spec.dtypes)
    for column in columns.values():
        hold_artifacts(run.workspace.objects, column)
    failed = {row: why for column in columns.values() for row, why in column.failed.items()}
    own = [row for row, why in failed.items() if not why.is_inherited]
    if own and run.job.options.on_error != "continue":
        raise builder.file.error(f"row {min(own)}: {failed[min(own)]}", "query", kind=ExecutionError)
    run.progress.add(Tally(failed=len(failed)))
    for table, count in result.left_out.items():
        if count:
            text = (
                f'left out {counted(count, "row")} of "{table}", because a cell that decides on it is failed'
            )
            run.instance.note(note := Note(NoteKind.LEFT_OUT, text, builder.name))
            warnings.warn(f"{run.job.table}, {note}", TableVaultWarning, stacklevel=2)
    trace = msgspec.structs.replace(
        result.trace, columns={name: result.trace.columns[name] for name in columns}
    )
    return Made(
        columns,
        Origins.none(len(columns[builder.columns[0]])),
        [run.edge(builder, *use) for use in step.uses],
        trace=trace,
        source_rows=result.rows if result.rows.num_columns else None,
    )
