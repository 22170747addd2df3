"""Let another process see how far a run has come, without running any of its code.

A run saves the instance so far before each builder. For the builder that is running it saves either
the rows' keys, to be matched with the journal, or each row as it is made.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Use
from tablevault.engine.run import BuilderRun, Run
from tablevault.engine.steps.classify import SortedRows
from tablevault.provenance.sources import edge_of
from tablevault.provenance.verdicts import Verdicts
from tablevault.store import unfinished
from tablevault.store.calls import put_origins
from tablevault.store.records import SELF, BuilderInfo, Edge, OwnCode
from tablevault.store.unfinished import CHECKPOINT_FILE, GROWING_FIELDS, STREAM_FILE, Advance, RunningBuilder
from tablevault.values import tagged


def builder_facts(run: BuilderRun) -> dict[str, Any]:
    """The fields of its `BuilderInfo` that are known before it runs."""
    builder, step = run.builder, run.step
    return {
        "name": builder.name,
        "type": builder.spec.builder_type,
        "index": builder.is_index,
        "return_type": builder.return_type,
        "cache": builder.cache,
        "code": builder.code.info if builder.code else None,
        "helpers": tuple(code.info for code, _ in builder.helpers),
        "settings": builder.settings(),
        "inputs": {each.field: each.place[0] in builder.spec.text_fields for each in builder.row_inputs},
        "written_out": builder.file.written_out,
        "keywords": {word: step.keywords[word] for word in sorted(builder.keywords) if word in step.keywords},
        "pool": run.pool,
        "former_columns": step.past.columns,
        "own_code": OwnCode(own.digest, own.folders) if (own := builder.own_packages) else None,
    }


def builder_info(run: BuilderRun) -> BuilderInfo:
    return BuilderInfo(columns=tuple(run.builder.columns), **builder_facts(run))


def modules_used(run: Run) -> tuple[str, ...]:
    return tuple(sorted({name for step in run.steps for code in step.builder.codes for name in code.modules}))


def start(run: Run) -> None:
    """Save the instance so far, and all that is known of the builders that have not finished."""
    if run.mode.dry:
        return
    done = {builder.name for builder in run.info.builders}
    waiting = [step for step in run.steps if step.builder.name not in done]
    uses = [(step.builder, use) for step in waiting for use in (*step.builder.field_uses, *step.uses)]
    infos = tuple(builder_info(BuilderRun.of(run, step)) for step in waiting)
    edges = tuple(_edge_so_far(builder, *use) for builder, use in uses)
    point = unfinished.Checkpoint(info=run.info, waiting=infos, edges=edges, modules=modules_used(run))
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


def save_rows(run: BuilderRun, rows: SortedRows, blank: Collection[int], verdicts: Verdicts) -> None:
    """Save what is known of each row, and the keys of those that wait for a call."""
    file = unfinished.keys_file(run.builder.name)
    run.workspace.save_bytes(file, [each.reshape(-1).data for each in (rows.missing, rows.keys)])
    corrected = [
        (name, row, verdicts.marks[name][row].note, tagged.encode(value).decode())
        for name, cells in verdicts.cells.items()
        for row, value in cells.items()
    ]
    marks = (mark for column in verdicts.marks.values() for mark in column.values())
    running = RunningBuilder(
        name=run.builder.name,
        dtypes=run.builder.spec.dtypes,
        file=file,
        origins=put_origins(run.workspace.objects, rows.origins),
        asked=len(rows.missing),
        failed={row: why.cause for row, why in rows.failed.items()},
        failure_kinds={row: why.kind for row, why in rows.failed.items()},
        blank=sorted(blank),
        corrected=corrected,
        confirmed=[mark.note for mark in marks if mark.state == "confirmed"],
    )
    save(run, running)


def start_stream(run: BuilderRun) -> None:
    run.workspace.save_bytes(STREAM_FILE, b"")
    name, spec, key = run.builder.name, run.builder.spec, tuple(run.builder.spec.primary_key)
    save(run, RunningBuilder(name=name, dtypes=spec.dtypes, primary_key=key, file=STREAM_FILE))


def stream_row(run: Run, row: int, values: Sequence[Any], origin: tuple[str, int] | None) -> None:
    run.workspace.append_bytes(STREAM_FILE, tagged.encode([row, values, origin]) + b"\n")
