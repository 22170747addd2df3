"""Random queries over random tables, against a plain Python evaluator that tracks cells and failures."""

import random
from dataclasses import dataclass, field, replace

import pytest
from query.tables import FAILED, query, rows_of, source, sources_of


@dataclass(frozen=True)
class Row:
    """Every step has the columns k (a group) and v (a number)."""

    k: object
    v: object
    order: tuple
    k_from: frozenset
    v_from: frozenset
    conditions: frozenset = frozenset()
    in_doubt: bool = False

    def tested(self, cells, failed=False):
        return replace(self, conditions=self.conditions | cells, in_doubt=self.in_doubt or failed)


@dataclass
class Evaluator:
    chance: random.Random
    tables: dict
    lost: bool = field(default=False)

    def scan(self, name):
        rows = [
            Row(k, v, (id_,), frozenset({(name, "k", at)}), frozenset({(name, "v", at)}))
            for at, (id_, k, v) in enumerate(zip(*self.tables[name].values(), strict=True))
        ]
        return f"select k, v from {name}", rows

    def any_query(self, depth):
        if not depth:
            return self.scan(self.chance.choice("ab"))
        step = self.chance.choice([self.where, self.join, self.group, self.union, self.top, self.unnest])
        text, rows = self.any_query(depth - 1)
        return step(f"({text})", rows)

    def where(self, text, rows):
        low = self.chance.randrange(5)
        kept = [r.tested(r.v_from, r.v is FAILED) for r in rows if r.v is FAILED or (r.v or 0) > low]
        self.lost |= any(r.v is FAILED for r in rows)
        return f"select * from {text} where v > {low}", kept

    def join(self, text, rows):
        kind, (other, others) = self.chance.choice(["", "left"]), self.scan("b")
        found = []
        for one in rows:
            matches = [r for r in others if one.k is FAILED or one.k == r.k]
            self.lost |= one.k is FAILED
            for r in matches:
                v = FAILED if kind and one.k is FAILED else r.v
                row = replace(one, v=v, v_from=r.v_from, order=(one.order, r.order))
                found.append(row.tested(one.k_from | r.k_from, one.k is FAILED))
            if kind and not matches:
                found.append(
                    replace(one, v=None, v_from=frozenset(), order=(one.order, ())).tested(one.k_from)
                )
        return f"select x.k, y.v from {text} x {kind} join ({other}) y on x.k = y.k", found

    def group(self, text, rows):
        strays, found = any(r.k is FAILED for r in rows), []
        self.lost |= strays
        for k in dict.fromkeys(r.k for r in rows):
            own = [r for r in rows if r.k == k]
            present = [r.v for r in own if r.v is not None]
            failed = strays or FAILED in present or any(r.in_doubt for r in own)
            v = FAILED if failed else sum(present) if present else None
            k_from, v_from, tests = (
                frozenset().union(*(getattr(r, name) for r in own))
                for name in ("k_from", "v_from", "conditions")
            )
            in_doubt = k is FAILED or all(r.in_doubt for r in own)
            found.append(Row(k, v, (99 if k is FAILED else k,), k_from, v_from, tests | k_from, in_doubt))
        return f"select k, sum(v) as v from {text} group by k", found

    def union(self, text, rows):
        other, others = self.scan("a")
        found = [replace(r, order=(at, r.order)) for at, side in enumerate([rows, others]) for r in side]
        return f"select * from {text} union all {other}", found

    def top(self, text, rows):
        self.lost |= any(r.v is FAILED for r in rows)
        rows = [r.tested(r.v_from, r.v is FAILED) for r in rows]
        sure = [replace(r, order=(r.v is None, -(r.v or 0), r.order)) for r in rows if not r.in_doubt]
        others = [replace(r, k=FAILED, v=FAILED, order=()) for r in rows if r.in_doubt]
        return f"select * from {text} order by v desc limit 4", sorted(sure, key=lambda r: r.order)[
            :4
        ] + others

    def unnest(self, text, rows):
        self.lost |= any(r.v is FAILED for r in rows)
        found = [
            replace(r, v=item, order=(r.order, at), in_doubt=r.in_doubt or r.v is FAILED)
            for r in rows
            for at, item in enumerate([FAILED] if r.v is FAILED else [r.v, 2])
        ]
        return f"select k, unnest([v, 2]) as v from {text}", found


def cells_of(result, row, column, role):
    sources = [each for each in sources_of(result.trace, result.rows, row, column) if each.role == role]
    return {(each.table, name, at) for each in sources for name in each.columns for at in each.rows}


@pytest.mark.parametrize("seed", range(60))
def test_values_order_sources_and_failures_match_a_naive_evaluator(seed):
    chance = random.Random(seed)

    def table(size, keys):
        values = [*range(8), None, *([FAILED] if seed % 2 else [])]
        return {
            "id": chance.sample(range(50), size),
            "k": chance.choices(keys, k=size),
            "v": [1, *chance.choices(values, k=size - 1)],
        }

    tables = {
        "a": table(10, [0, 1, 2, 3, 4, *([FAILED] if seed % 4 == 1 else [])]),
        "b": table(5, [1, 2, 3, 5]),
    }
    naive = Evaluator(chance, tables)
    text, rows = naive.any_query(chance.randrange(1, 4))
    expected = sorted((r for r in rows if not r.in_doubt), key=lambda r: r.order)
    result = query(text, *(source(name, ["id"], **cells) for name, cells in tables.items()))
    assert result.trace.by_cell
    assert rows_of(result) == [(r.k, r.v) for r in expected], text
    assert bool(result.left_out) == naive.lost, text
    for at, row in enumerate(expected):
        assert cells_of(result, at, "k", "value") == row.k_from, text
        assert cells_of(result, at, "v", "value") == row.v_from, text
        assert cells_of(result, at, "v", "condition") == row.conditions, text
