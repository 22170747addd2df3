"""Copy cells in bulk. They keep their types, and no call is made or recorded."""

from dataclasses import replace

from tablevault.builders.copy_type import CopyBuilder
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.errors import ArtifactError
from tablevault.references.resolved import Cells, Delivery
from tablevault.store.calls import Origins
from tablevault.store.objects import Objects
from tablevault.store.records import Tally
from tablevault.values.column import Column, positions
from tablevault.values.plain import Artifact


def copy_cells(run: Run, step: Step, applied: AppliedCorrections) -> Made | None:
    """None unless the builder copies just one cell for each row. Any other goes through calls."""
    builder, own = step.builder, run.instance.source()
    is_plain = len(builder.columns) == 1 and not (builder.spec.dtypes or builder.when)
    if (
        not isinstance(builder.spec, CopyBuilder)
        or not is_plain
        or step.reads_own_rows
        or run.instance.carried
    ):
        return None
    arguments = Arguments(step, run.resolver(step, own), positions(run.info.rows))
    if not isinstance(cells := arguments.resolved["value"], Cells):
        return None
    corrected = applied.fully_corrected_rows(builder.columns)
    failed = {row: why for row, why in arguments.problems.items() if row not in corrected}
    column = replace(cells.column(Delivery()), failed=failed)
    hold_artifacts(run.workspace.objects, column)
    lost = [row for row, why in failed.items() if not why.is_pending]
    run.progress.demands[builder.name] = Demand(skipped=len(lost), cost=0.0)
    if run.mode.is_execution:
        run.progress.add(Tally(failed=len(lost)))
        if own_faults := [row for row in lost if not failed[row].is_inherited]:
            first = min(own_faults)
            Recorder(run.caller, builder, 0, own.key).fail([first], Fault(failed[first].cause))
        if run.control.reason:
            raise HaltedRun
    edges = [run.edge(builder, *use) for use in arguments.uses]
    return Made({builder.columns[0]: column}, Origins.none(run.info.rows), edges)


def hold_artifacts(objects: Objects, column: Column) -> None:
    """Take hold of the files of cells that come from another instance."""
    for name, checksum in column.artifacts.items():
        if not objects.adopt(checksum, Artifact(name, checksum, column.folder).path, quick=True):
            raise ArtifactError(f"the artifact {name} is missing or damaged; verify() lists the damage")
