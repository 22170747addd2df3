"""What an execution would do: the same run, with no column call made."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from tablevault.builders.context import CallError
from tablevault.builders.references.resolved import CallPlace
from tablevault.builders.spec import Estimate
from tablevault.builders.types import CopyBuilder
from tablevault.display.rendering import for_notebook
from tablevault.engine.run import Bound, BuilderRun, Demand, Run, weakest
from tablevault.engine.steps.arguments import Arguments
from tablevault.errors import counted, warn
from tablevault.values.column import Rows
from tablevault.values.text import money
from tablevault.values.wording import encodable

_TOTALS = ("calls", "reused", "cost", "fewest_calls", "least_cost", "bound")


@dataclass(frozen=True)
class BuilderPlan:
    """The calls of one builder. Tokens and cost are estimates, and None where they are unknown."""

    builder: str
    columns: tuple[str, ...]
    calls: int
    """Calls to make. Where inputs are not made yet, the most that it can be."""
    reused: int
    reason: str
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    table: str = ""
    version: str = ""
    bound: Bound | None = None
    """Where the count is not known yet: whether it is `at most` or `at least` this."""
    fewest_calls: int | None = None
    """With a cascade, for which `calls` and `cost` are the most that they can be."""

    @property
    def least_cost(self) -> float | None:
        """The same as `cost`, unless there is a cascade."""
        if self.cost is None or self.fewest_calls is None or not self.calls:
            return self.cost
        return self.cost * self.fewest_calls / self.calls


@dataclass(frozen=True)
class Plan:
    """The column calls that a table's version would make and reuse; with no `table`, a whole workflow."""

    table: str | None
    version: str | None
    rows: int
    builders: tuple[BuilderPlan, ...]
    stale_sources: tuple[str, ...] = ()
    """Stale tables upstream. A refresh would execute them first, and may then make more calls."""

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.builders)

    @property
    def reused(self) -> int:
        return sum(each.reused for each in self.builders)

    @property
    def cost(self) -> float | None:
        costs = [each.cost for each in self.builders if each.cost is not None]
        return sum(costs, 0.0) if len(costs) == len(self.builders) else None

    @property
    def fewest_calls(self) -> int | None:
        """With a cascade, for which `calls` and `cost` are the most that they can be."""
        if all(each.fewest_calls is None for each in self.builders):
            return None
        return sum(each.calls if each.fewest_calls is None else each.fewest_calls for each in self.builders)

    @property
    def least_cost(self) -> float | None:
        return None if self.cost is None else sum((each.least_cost or 0.0 for each in self.builders), 0.0)

    @property
    def bound(self) -> Bound | None:
        return weakest(*(each.bound for each in self.builders))

    def to_dict(self) -> dict[str, Any]:
        builders = [
            {**asdict(each), "columns": list(each.columns), "least_cost": each.least_cost}
            for each in self.builders
        ]
        totals = {name: getattr(self, name) for name in _TOTALS}
        return {**asdict(self), "builders": builders, "stale_sources": list(self.stale_sources), **totals}

    def __repr__(self) -> str:
        if self.table is not None:
            lines = [f"Plan for {self.table} ({self.version}): {self.rows:,} rows, {_counts(self)}"]
        elif self.builders:
            tables = counted(len({each.table for each in self.builders}), "table")
            lines = [f"Plan for {tables}: {_counts(self)}"]
        else:
            lines = ["No table needs a call."]
        for each in self.builders:
            tokens = ""
            if each.input_tokens:
                tokens = f", about {each.input_tokens:,} tokens in and {each.output_tokens:,} out"
            name = each.builder if self.table else f"{each.table}.{each.builder}"
            lines.append(f"  {name}: {_counts(each)}{tokens} ({each.reason})")
        if self.stale_sources:
            lines.append(f"Stale upstream: {', '.join(self.stale_sources)}. A refresh may make more calls.")
        return encodable("\n".join(lines))

    def _repr_html_(self) -> str:
        return for_notebook("plan.html", plan=self)


def _counts(plan: Plan | BuilderPlan) -> str:
    if plan.cost is None:
        known = sum(each.cost or 0 for each in getattr(plan, "builders", ()))
        cost = f"about {money(known)} and an unknown cost" if known else "cost unknown"
    else:
        cost = f"about {money(plan.cost)}" if plan.cost else "no cost expected"
    calls = " ".join(filter(None, (plan.bound, counted(plan.calls, "call"))))
    if plan.fewest_calls is not None and plan.fewest_calls < plan.calls and plan.bound != "at least":
        calls = f"{plan.fewest_calls:,} to {counted(plan.calls, 'call')}"
        cost = f"about {money(plan.least_cost or 0.0)} to {money(plan.cost)}" if plan.cost else cost
    return f"{calls} to make, {plan.reused:,} reused, {cost}"


_ROWS = {
    "at most": "counting every row that cells not made yet may let through",
    "at least": "and more if cells not made yet give more rows",
}


def plan_of(run: Run, upstream: Bound | None = None) -> Plan:
    """The plan that a dry run found. `upstream` says how the rows of the tables that it reads err."""
    rows_bound = weakest(upstream, run.progress.rows_bound)
    plans = []
    for step in run.steps[0 if run.steps[0].builder.name in run.progress.demands else 1 :]:
        demand, builder = run.progress.demands[step.builder.name], step.builder
        is_range = demand.fewest is not None and demand.fewest < demand.make
        reasons = _reasons(BuilderRun.of(run, step), demand) + ([_ROWS[rows_bound]] if rows_bound else [])
        estimates = (demand.input_tokens, demand.output_tokens, demand.cost)
        calls = (builder.name, tuple(builder.columns), demand.make, demand.reuse, "; ".join(reasons))
        bound = rows_bound or ("at most" if demand.waiting or is_range else None)
        plans.append(BuilderPlan(*calls, *estimates, run.job.table, run.job.version, bound, demand.fewest))
    return Plan(run.job.table, run.job.version, run.info.rows, tuple(plans))


def _reasons(run: BuilderRun, demand: Demand) -> list[str]:
    builder, previous = run.builder, run.previous
    maker = previous and previous.info.columns.get(builder.columns[0])
    before = previous.info.builder(maker.builder) if previous and maker else None
    ready = demand.make - demand.waiting
    if isinstance(builder.spec, CopyBuilder) and not (demand.make or demand.reuse):
        reasons = ["copied, with no call"]
    elif not demand.make and not demand.skipped:
        reasons = ["no call is needed" if demand.predicted else "every call is on record"]
    elif not ready:
        reasons = []
    elif builder.cache == "never":
        reasons = ["cache: never"]
    elif before is None:
        reasons = ["not run before"]
    elif before.code and builder.code and before.code.fingerprint != builder.code.info.fingerprint:
        reasons = ["its code changed"]
    elif before.own_code and builder.own_packages and before.own_code.digest != builder.own_packages.digest:
        reasons = [f"{' or '.join(builder.own_packages.names)}, which its code imports, changed"]
    elif before.pool != run.pool:
        now = builder.settings()
        fields = [name for name in {**before.settings, **now} if before.settings.get(name) != now.get(name)]
        reasons = [f"{', '.join(fields) or 'its columns or type'} changed"]
    elif before.cascade and before.settings.get("cascade") != builder.settings().get("cascade"):
        reasons = ["its cascade changed" if builder.cascade else "its cascade was removed"]
    else:
        again = "changed inputs or failed before" if maker and maker.failed else "changed inputs"
        reasons = _counted({"{} new rows": demand.new_rows, f"{{}} with {again}": ready - demand.new_rows})
    others = {
        "up to {} that read cells not made yet": demand.waiting,
        "{} left null by when": demand.blank,
        "{} corrected": demand.corrected,
        "{} keep their answers": demand.kept,
        "{} stay predicted": demand.predicted,
        "{} will fail, as an input is failed or missing": demand.skipped,
    }
    if demand.fewest is not None and demand.fewest < demand.make:
        reasons.append("its cascade asks fewer rows the easier they are")
    return [*reasons, *_counted(others), *demand.cautions]


def _counted(phrases: dict[str, int]) -> list[str]:
    return [phrase.format(f"{count:,}") for phrase, count in phrases.items() if count > 0]


_MAKES_STEPS = re.compile(r"\btablevault\b[^\n]*\b(ask|ask_async|recorded)\b")
SAMPLE = 500
"""More calls than this are estimated from an even sample."""


def even_sample(arguments: Arguments, rows: Rows, size: int) -> Iterator[dict[str, Any]]:
    """The arguments of at most `size` of these rows' calls."""
    places = np.linspace(0, len(rows) - 1, min(len(rows), size)).astype(np.int64)
    return (arguments.of([row], CallPlace()) for row in rows[places].tolist())


def expected_requests(run: BuilderRun) -> Callable[..., Iterable[Estimate]] | None:
    """The attribute `expected_requests` of a builder's function: it takes the same arguments."""
    function = partial(run.step.function or print)  # which unwraps another partial
    found = getattr(function.func, "expected_requests", None)
    return found and partial(found, *function.args, **function.keywords)


def _cautions(run: BuilderRun, estimates: list[Estimate], scale: float, saving: float) -> Iterator[str]:
    if expected_requests(run):
        yield f"about {counted(round(scale * len(estimates)), 'request')}, of which those on record are free"
    if run.builder.helpers:
        yield "turns after the first are not counted"
    if over := [each for each in estimates if each.context and each.input_tokens > each.context]:
        prompts = counted(round(scale * len(over)), "prompt")
        text = f"{prompts} will not fit the model's context of {over[0].context:,} tokens"
        text += "; extract, summarise and themes read text of any length"
        warn(f"{run.job.table}, {run.builder.name}: {text}")
        yield text
    if saving:
        yield f"the prompt cache saves about {money(saving)}"


def estimate_calls(run: BuilderRun, arguments: Arguments | None, rows: Rows, demand: Demand) -> Demand:
    """From the builder type's or the function's estimate, or else from what these calls cost before.

    Cells that are not made yet count as empty.
    """
    builder = run.builder
    if not demand.make or builder.is_free:
        return demand.but(cost=0.0)
    sample, estimates, expected = [], list[Estimate](), expected_requests(run)
    for each in even_sample(arguments, rows, SAMPLE) if arguments else ():
        if expected:
            with suppress(CallError):  # the row will fail unsent
                estimates += expected(**each)
        elif estimate := builder.spec.estimate(each):
            estimates.append(estimate)
        else:
            break
        sample.append(each)
    if estimates or (sample and not demand.waiting):
        scale = demand.make / len(sample)
        costs = [each.cost for each in estimates if each.cost is not None]
        saving = builder.spec.saving(sample, demand.make, has_all_cells=not demand.waiting)
        return demand.but(
            input_tokens=round(scale * sum(each.input_tokens for each in estimates)),
            output_tokens=round(scale * sum(each.output_tokens for each in estimates)),
            cost=scale * sum(costs) - saving if len(costs) == len(estimates) else None,
            cautions=(*demand.cautions, *_cautions(run, estimates, scale, saving)),
        )
    segments = run.records.store.catalog.segments(table_id=run.table.id)
    earlier = [each for each in segments if each.builder == builder.name]
    last = [each for each in earlier if each.operation == earlier[-1].operation]
    modules = [run.job.modules[name] for code in builder.codes for name in code.modules]
    if any(each.of_steps for each in earlier) or any(_MAKES_STEPS.search(text) for text in modules):
        unknown = "how many steps each call makes, and which are on record, shows only as it runs"
        demand = demand.but(cautions=(*demand.cautions, unknown))
        paid = [each.operation for each in earlier if each.cost or each.unpriced]
        last = [each for each in earlier if paid and each.operation == paid[-1]]
    cost, calls = sum(each.cost for each in last), sum(each.calls for each in last if not each.of_steps)
    if not calls or any(each.unpriced for each in last) or (not cost and not builder.code):
        return demand
    return demand.but(cost=demand.make * cost / calls)
