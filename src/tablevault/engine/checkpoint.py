"""Let another process see how far a run has come, without running any of its code.

A run saves the instance so far before each builder. For the builder that is running it saves either
the rows' keys, to be matched with the journal, or each row as it is made.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Use
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.provenance.sources import edge_of
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.calls import Keys
from tablevault.store.origins import Origins, put_origins
from tablevault.store.records import SELF, BuilderInfo, Edge, OwnCode
from tablevault.store.unfinished import (
    CHECKPOINT_FILE,
    GROWING_FIELDS,
    STREAM_FILE,
    Advance,
    Checkpoint,
    RunningBuilder,
    keys_file,
)
from tablevault.values import tagged
from tablevault.values.column import Rows
from tablevault.values.plain import Failure


def builder_facts(run: Run, step: Step) -> dict[str, Any]:
    """The fields of its `BuilderInfo` that are known before it runs."""
    builder = step.builder
    return {
        "name": builder.name,
        "type": builder.spec.builder_type,
        "index": builder.is_index,
        "return_type": builder.return_type,
        "cache": builder.cache,
        "code": builder.code.info if builder.code else None,
        "settings": builder.settings(),
        "inputs": {each.field: each.place[0] in builder.spec.text_fields for each in builder.row_inputs},
        "keywords": {word: step.keywords[word] for word in sorted(builder.keywords) if word in step.keywords},
        "pool": builder.pool(run.table.id),
        "former_columns": step.past.columns,
        "own_code": OwnCode(own.digest, own.folders) if (own := builder.own_packages) else None,
    }


def builder_info(run: Run, step: Step) -> BuilderInfo:
    return BuilderInfo(columns=tuple(step.builder.columns), **builder_facts(run, step))


def modules_used(run: Run) -> tuple[str, ...]:
    return tuple(
        sorted({name for step in run.steps if step.builder.code for name in step.builder.code.modules})
    )


def start(run: Run) -> None:
    """Save the instance so far, and all that is known of the builders that have not finished."""
    if run.mode.dry:
        return
    done = {builder.name for builder in run.info.builders}
    waiting = [step for step in run.steps if step.builder.name not in done]
    uses = [(step.builder, use) for step in waiting for use in (*step.builder.field_uses, *step.uses)]
    point = Checkpoint(
        info=run.info,
        waiting=tuple(builder_info(run, step) for step in waiting),
        edges=tuple(_edge_so_far(builder, *use) for builder, use in uses),
        modules=modules_used(run),
    )
    run.workspace.save_bytes(CHECKPOINT_FILE, msgspec.json.encode(point) + b"\n")
    run.instance.saved = run.info


def _edge_so_far(builder: Builder, place: str, use: Use) -> Edge:
    """A reader of the checkpoint puts in the digests of the instance's own columns."""
    edge = edge_of(builder.name, place, use)
    return edge.but(columns=dict.fromkeys(use.columns, "")) if edge.table == SELF else edge


def save(run: Run, running: RunningBuilder | None = None) -> None:
    """Add a line with what is new since the last, so that many builders do not each save all the others."""
    if (saved := run.instance.saved) is None:
        return
    info = run.instance.saved = run.info
    more = info.but(**{name: getattr(info, name)[len(getattr(saved, name)) :] for name in GROWING_FIELDS})
    run.workspace.append_bytes(CHECKPOINT_FILE, msgspec.json.encode(Advance(more, running)) + b"\n")


def save_rows(
    run: Run,
    builder: Builder,
    origins: Origins,
    asked: tuple[Rows, Keys],
    failed: Mapping[int, Failure],
    blank: Collection[int],
    applied: Verdicts,
) -> None:
    """`asked` has the rows that wait for a call, and their keys."""
    run.workspace.save_bytes(file := keys_file(builder.name), [each.reshape(-1).data for each in asked])
    corrected = [
        (name, row, applied.marks[name][row].note, tagged.encode(value).decode())
        for name, cells in applied.cells.items()
        for row, value in cells.items()
    ]
    reused = put_origins(run.workspace.objects, origins)
    running = RunningBuilder(
        name=builder.name,
        dtypes=builder.spec.dtypes,
        file=file,
        origins=reused,
        asked=len(asked[0]),
        failed={row: why.cause for row, why in failed.items()},
        failure_kinds={row: why.kind for row, why in failed.items()},
        blank=sorted(blank),
        corrected=corrected,
        confirmed=[
            mark.note
            for marks in applied.marks.values()
            for mark in marks.values()
            if mark.state == "confirmed"
        ],
    )
    save(run, running)


def start_stream(run: Run, builder: Builder) -> None:
    run.workspace.save_bytes(STREAM_FILE, b"")
    key = tuple(builder.spec.primary_key)
    save(
        run, RunningBuilder(name=builder.name, dtypes=builder.spec.dtypes, primary_key=key, file=STREAM_FILE)
    )


def stream_row(run: Run, row: int, values: Sequence[Any], origin: tuple[str, int] | None) -> None:
    run.workspace.append_bytes(STREAM_FILE, tagged.encode([row, values, origin]) + b"\n")
