"""`keep_answers`: find the answers that rows have, where their own inputs are as they were."""

import operator

import numpy as np

from tablevault.engine.run import BuilderRun
from tablevault.errors import TableReferenceError
from tablevault.provenance.keys import as_executed, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.store.marks import Mark
from tablevault.store.origins import Origins
from tablevault.values import hashing
from tablevault.values.column import Rows, positions


def kept_answers(run: BuilderRun, rows: Rows) -> tuple[Origins, list[Mark]]:
    """For each row: the call behind its cell in the previous instance, if it keeps that, and its mark."""
    previous, column, own = run.previous, run.builder.columns[0], run.instance.source()
    before = previous.info.maker(column) if previous and column in previous.info.columns else None
    if previous is None or before is None or before.index or run.job.options.force_execute:
        return Origins.none(len(rows)), []
    if set(before.columns) != set(run.builder.columns) or before.return_type not in ("row-wise", "batch"):
        return Origins.none(len(rows)), []
    cache = InstanceCache(run.records.store)
    then = rows_with_keys(cache.source(previous), key_texts(own, rows))
    then[np.isin(then, list(previous.stored(column).failed))] = -1
    executed, there = as_executed(cache.store, previous, then)
    at = np.flatnonzero((then >= 0) & (there >= 0))
    is_same = np.ones(len(at), bool)
    for part, earlier in StoredBuilder(cache, executed, before).own_inputs(there[at]):
        try:
            now = run.resolver(run.step, own).resolve(part, rows[at])
        except TableReferenceError:
            earlier = None
        if earlier is None:  # what it read is gone, so there is no telling
            return Origins.none(len(rows)), []
        tokens = (map(hashing.pack, each.tokens(positions(len(at)))) for each in (earlier, now))
        is_same &= np.fromiter(map(operator.eq, *tokens), bool, len(at))
    then[np.setdiff1d(positions(len(rows)), at[is_same])] = -1
    fresh, had = Mark("kept", previous.info.unedited or previous.info.id), previous.stored(column).marks.all()
    marks = [
        mark if isinstance(mark := had.get(row), Mark) and mark.state == "kept" else fresh
        for row in then.tolist()
    ]
    return previous.origins(before).take(then), marks
