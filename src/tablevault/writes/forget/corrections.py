"""Which corrections and confirmations go with the lost rows, and what the others keep."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from tablevault.provenance.keys import rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store.instances import Instance
from tablevault.store.records import Correction, Judged
from tablevault.values.plain import FailureKind
from tablevault.writes.forget.losses import Losses, digests
from tablevault.writes.forget.quotes import Quotes


class _TableVerdicts:
    """One table's corrections, beside what its instances lose."""

    def __init__(self, losses: Losses, table_id: str) -> None:
        self._losses, self._table_id, self._history = losses, table_id, losses.histories[table_id]
        self._instances = losses.of_table([table_id])
        self._rows: dict[tuple[str, ...], dict[str, int]] = {}
        columns, distinct = sorted({each.column for each in self._history}), {}
        for instance in self._instances:
            if loss := losses.of.get(instance.info.id):
                distinct[digests(instance), *(loss.with_spared([n]).tobytes() for n in columns)] = instance
        lost = (each for each in self._history if any(self._is_lost_in(i, each) for i in distinct.values()))
        self.on_lost_cells = {each.id for each in lost}
        """The ids of those whose cell some instance loses, whatever they were based on."""

    def _row(self, instance: Instance, each: Correction) -> int:
        """-1 if the instance lacks it. Instances with the same keys are searched once."""
        if (place := digests(instance)) not in self._rows:
            keys = list({each.key for each in self._history})
            rows = rows_with_keys(InstanceSource(instance), keys).tolist()
            self._rows[place] = dict(zip(keys, rows, strict=True))
        return self._rows[place][each.key]

    def _is_lost_in(self, instance: Instance, each: Correction) -> bool:
        loss = self._losses.of.get(instance.info.id)
        return loss is not None and self._row(instance, each) in loss.with_spared([each.column])

    def _was_erased(self, base: Instance, each: Correction) -> bool:
        """By an earlier `forget`, so that the instance no longer shows what the cell held."""
        has_column = base.info.revision and each.column in base.info.columns
        why = base.stored(each.column).failed.get(self._row(base, each)) if has_column else None
        return why is not None and why.kind is FailureKind.NOT_MADE

    def _stands_in(self, each: Correction) -> Iterator[Instance]:
        """The instances that have the very cells which it was based on."""
        base = self._losses.live.get(each.instance_id)
        if base and self._row(base, each) >= 0 and not self._was_erased(base, each):
            yield base
        for instance in reversed(self._instances):
            if each.column in instance.info.columns and (row := self._row(instance, each)) >= 0:
                mark = instance.stored(each.column).mark(row)
                if mark and mark.kind.holds and mark.note == each.id:
                    yield instance

    def _is_in_doubt(self, each: Correction) -> bool:
        """The instance that it was made on is deleted, and may have held the rows."""
        losses, scope = self._losses, self._losses.scope
        is_deleted = each.instance_id in losses.reached and each.instance_id not in losses.live
        return is_deleted and scope.has(each.operation) and not scope.is_check

    def made_from_lost_rows(self) -> Iterator[Correction]:
        losses, own = self._losses, self._table_id
        tests = {name: losses.key_test(name) for name in (own, *losses.covered)}
        keys_tell = any(keys.is_key and keys.salt != losses.salt for keys in losses.gone(own))
        for each in self._history:
            base = losses.live.get(each.instance_id)
            named = [(own, each.key), *((cell.table_id, cell.key) for cell in each.judged)]
            if any(table_id in losses.covered and tests[table_id](key) for table_id, key in named):
                yield each
            elif each.id in self.on_lost_cells:
                # An instance that keeps the cell shows that what it was based on did not hold the rows.
                if all(self._is_lost_in(instance, each) for instance in self._stands_in(each)):
                    yield each
            # Of a row that has vanished, only the key can show that it is someone else's.
            elif all(self._row(e, each) < 0 for e in ([base] if base else self._instances)) and (
                tests[own](each.key) or (self._is_in_doubt(each) and not keys_tell)
            ):
                yield each

    def with_earlier(self, lost: Iterable[Correction]) -> dict[str, Correction]:
        """An earlier one of the same cell would otherwise stand again."""
        ids, cells, found = {each.id for each in lost}, set(), {}
        for each in self._history:  # an undo copies the line that it restores
            ids.update([each.id] if each.restored and each.restored.of in ids else [])
        for each in reversed(self._history):
            if each.id in ids or (each.key, each.column) in cells:
                cells.add((each.key, each.column))
                found[each.id] = each
        return found

    def is_over_lost_answer(self, each: Correction) -> bool:
        """Whether the answer that it replaced may hold the rows. A kept instance can show that it did not."""
        if base := self._losses.live.get(each.instance_id):
            is_new = self._losses.scope.has(each.operation) and not self._losses.scope.is_check
            is_lost = each.id in self.on_lost_cells and self._is_lost_in(base, each)
            return is_lost or (is_new and self._was_erased(base, each))
        return self._is_in_doubt(each) and (each.id in self.on_lost_cells or not any(self._stands_in(each)))


def lost_corrections(
    losses: Losses, quotes: Quotes, operations: Collection[str]
) -> tuple[dict[str, Correction], set[str]]:
    """Those that go, by id; and the ids of those that lose only the answer which they replaced.

    One goes if it quotes a lost row, if one of `operations` made it, or if its cell's own inputs held a row.
    """
    found, emptied = dict[str, Correction](), set[str]()
    for table_id, history in losses.histories.items():
        if not history:
            continue
        verdicts = _TableVerdicts(losses, table_id)
        if losses.kept is None:
            lost = [each for each in history if each.operation in operations]
            lost += verdicts.made_from_lost_rows() if table_id in losses.tables else ()
            found |= verdicts.with_earlier(lost)
            losses.tables.update([table_id] if lost else [])
            losses.has_doubts |= not verdicts.on_lost_cells <= found.keys()
        if table_id in losses.tables:
            over_lost = list(filter(verdicts.is_over_lost_answer, history))
            quoting = [each for each in history if quotes.has_key(each.value)]
            quoting += [each for each in over_lost if quotes.has_text(f"{each.key} {each.value}")]
            # On a cell that came with its row, what it replaced is what it was based on.
            quoting += [each for each in over_lost if not each.judged and quotes.has_text(each.replaced)]
            found |= verdicts.with_earlier(quoting)
            emptied.update(each.id for each in over_lost if each.judged)
    return found, emptied


def moved_cell(losses: Losses, correction: Correction, cell: Judged) -> Judged:
    """A row of a table with no key is named by its position, which the dropped rows change."""
    base = losses.live.get(correction.instance_id)
    info = base.info if base else losses.store.catalog.instance(correction.instance_id, archived=True)
    edge = next((each for each in info.lineage if each.table_id == cell.table_id), None) if info else None
    if info is None or edge is None or edge.primary_key or not cell.key.isdecimal():
        return cell
    row = int(cell.key)
    return cell.but(key=str(row - int(np.searchsorted(losses.dropped(info, edge), row))))
