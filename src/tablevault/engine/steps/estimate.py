"""Estimate what a builder's missing calls would use."""

from dataclasses import replace

import numpy as np

from tablevault.builders.references.resolved import Delivery
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.values.column import Rows

SAMPLE = 500
"""More calls than this are estimated from an even sample."""


def estimate_calls(run: Run, step: Step, arguments: Arguments | None, rows: Rows, demand: Demand) -> Demand:
    """From the builder type's own estimate, or else from what this builder's calls cost before.

    Cells that are not made yet count as empty.
    """
    builder = step.builder
    if not demand.make or builder.is_free:
        return replace(demand, cost=0.0)
    sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), SAMPLE)).astype(np.int64)].tolist()
    estimates = []
    for row in sample if arguments else ():
        if (estimate := builder.spec.estimate(arguments.of([row], Delivery()))) is None:  # type: ignore[union-attr]
            break
        estimates.append(estimate)
    if estimates:
        scale = demand.make / len(estimates)
        costs = [each.cost for each in estimates if each.cost is not None]
        return replace(
            demand,
            input_tokens=round(scale * sum(each.input_tokens for each in estimates)),
            output_tokens=round(scale * sum(each.output_tokens for each in estimates)),
            cost=scale * sum(costs) if len(costs) == len(estimates) else None,
        )
    earlier = [
        each
        for each in run.caller.records.store.catalog.segments(table_id=run.table.id)
        if each.builder == builder.name
    ]
    if not earlier or earlier[-1].unpriced or (not earlier[-1].cost and not builder.code):
        return demand
    return replace(demand, cost=demand.make * earlier[-1].cost / earlier[-1].calls)
