"""Which corrections and confirmations go with the lost rows, and what the others keep."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from tablevault.provenance.keys import rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.records import Correction, Judged, TableInfo
from tablevault.writes.forget.losses import Losses
from tablevault.writes.forget.quotes import Quotes


class TableVerdicts:
    """One table's corrections, beside what its instances lose."""

    def __init__(self, losses: Losses, table: TableInfo) -> None:
        self._losses, self._table = losses, table
        self.history = correction_history(losses.store.layout, table)
        self._instances = losses.of_table([table.id]) if self.history else []
        self._rows: dict[tuple[str, ...], dict[str, int]] = {}

    def _row(self, instance: Instance, each: Correction) -> int:
        """-1 if the instance lacks it. Instances with the same keys are searched once."""
        info = instance.info
        if (place := tuple(info.columns[name].digest for name in info.primary_key)) not in self._rows:
            keys = list({each.key for each in self.history})
            rows = rows_with_keys(InstanceSource(instance), keys).tolist()
            self._rows[place] = dict(zip(keys, rows, strict=True))
        return self._rows[place][each.key]

    def _is_lost_in(self, instance: Instance, each: Correction) -> bool:
        loss = self._losses.of.get(instance.info.id)
        return loss is not None and self._row(instance, each) in loss.with_spared([each.column])

    def _stands_in(self, each: Correction) -> Iterator[Instance]:
        """The instances that have the very cells which it was based on."""
        if (base := self._losses.live.get(each.instance_id)) and self._row(base, each) >= 0:
            yield base
        for instance in reversed(self._instances):
            if each.column in instance.info.columns and (row := self._row(instance, each)) >= 0:
                mark = instance.stored(each.column).marks.at(np.array([row], np.int64)).get(0)
                if isinstance(mark, Mark) and mark.kind.holds and mark.note == each.id:
                    yield instance

    @cached_property
    def on_lost_cells(self) -> list[Correction]:
        """Those whose cell some instance loses, whatever they were based on."""
        lost: dict[tuple[object, ...], Instance] = {}
        columns = sorted({each.column for each in self.history})
        for instance in self._instances:
            if loss := self._losses.of.get(instance.info.id):
                key = [instance.column_info(name).digest for name in instance.info.primary_key]
                lost[*key, *(loss.with_spared([name]).tobytes() for name in columns)] = instance
        return [e for e in self.history if any(self._is_lost_in(instance, e) for instance in lost.values())]

    def made_from_lost_rows(self) -> Iterator[Correction]:
        losses, table = self._losses, self._table
        tests = {name: losses.key_test(name) for name in (table.id, *losses.covered)}
        suspects = {each.id for each in self.on_lost_cells}
        for each in self.history:
            named = [(table.id, each.key), *((cell.table_id, cell.key) for cell in each.judged)]
            if any(table_id in losses.covered and tests[table_id](key) for table_id, key in named):
                yield each
            elif each.id in suspects:
                # An instance that keeps the cell shows that what it was based on did not hold the rows.
                if all(self._is_lost_in(instance, each) for instance in self._stands_in(each)):
                    yield each
            elif self._is_of_a_vanished_row(each) and (
                tests[table.id](each.key) or self._may_be_anyones(each)
            ):
                yield each

    def _is_of_a_vanished_row(self, each: Correction) -> bool:
        base = self._losses.live.get(each.instance_id)
        return all(self._row(instance, each) < 0 for instance in ([base] if base else self._instances))

    def _may_be_anyones(self, each: Correction) -> bool:
        """Its instance is deleted, and its key is not one by which a lost row could be told."""
        losses, scope = self._losses, self._losses.scope
        has_keys = any(keys.is_key and keys.salt != losses.salt for keys in losses.gone(self._table.id))
        is_doubt = each.instance_id in losses.reached and each.instance_id not in losses.live and not has_keys
        return is_doubt and scope.has(each.operation) and not scope.is_check

    def with_earlier(self, lost: Iterable[Correction]) -> dict[str, Correction]:
        """An earlier one of the same cell would otherwise stand again."""
        ids, cells, found = {each.id for each in lost}, set(), {}
        for each in self.history:  # an undo copies the line that it restores
            ids.update([each.id] if each.restored and each.restored.of in ids else [])
        for each in reversed(self.history):
            if each.id in ids or (each.key, each.column) in cells:
                cells.add((each.key, each.column))
                found[each.id] = each
        return found

    def over_lost_answers(self) -> list[Correction]:
        """Those that replaced an answer which may hold the rows."""
        losses = self._losses
        suspects = {each.id for each in self.on_lost_cells}

        def may_hold(each: Correction) -> bool:
            if base := losses.live.get(each.instance_id):
                return each.id in suspects and self._is_lost_in(base, each)
            is_doubt = losses.scope.has(each.operation) and not losses.scope.is_check
            return is_doubt and each.instance_id in losses.reached and not self._is_known_clean(each)

        return list(filter(may_hold, self.history))

    def _is_known_clean(self, each: Correction) -> bool:
        """Whether a kept instance shows that the answer under it came from no lost row."""
        return each not in self.on_lost_cells and any(True for _ in self._stands_in(each))


def lost_corrections(losses: Losses, operations: Collection[str]) -> dict[str, Correction]:
    """By id: those that `operations` made, and those on cells whose own inputs held a lost row."""
    found: dict[str, Correction] = {}
    for table in losses.store.catalog.tables():
        verdicts = TableVerdicts(losses, table)
        lost = [each for each in verdicts.history if each.operation in operations]
        if table.id in losses.tables:
            lost += verdicts.made_from_lost_rows()
        found |= verdicts.with_earlier(lost)
        losses.tables.update([table.id] if lost else [])
        losses.has_doubts |= any(each.id not in found for each in verdicts.on_lost_cells)
    return found


def quoting_corrections(losses: Losses, quotes: Quotes) -> tuple[dict[str, Correction], set[str]]:
    """Those that go since they quote a lost row; and the ids of those that lose only what they replaced."""
    found, emptied = dict[str, Correction](), set[str]()
    for table in (each for each in losses.store.catalog.tables() if each.id in losses.tables):
        verdicts = TableVerdicts(losses, table)
        over_lost = verdicts.over_lost_answers()
        quoting = [each for each in verdicts.history if quotes.has_key(each.value)]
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
