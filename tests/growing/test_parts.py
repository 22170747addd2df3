"""A column in parts gives the cells and the digest that it would give in one piece."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tablevault.store import packing
from tablevault.store.column_writer import ColumnWriter, patched, put_slices
from tablevault.store.marks import Mark
from tablevault.store.objects import Objects
from tablevault.values import digests, hashing
from tablevault.values.column import Column
from tablevault.values.plain import Failure
from tablevault.values.slices import Pieces

KINDS = [
    st.integers(-3, 3),
    st.sampled_from([0.0, -0.0, 1.5, float("nan")]),
    st.booleans(),
    st.text("ab ", max_size=30),
    st.binary(max_size=3),
    st.lists(st.none() | st.integers(0, 2), max_size=3),
    st.fixed_dictionaries(
        {"a": st.none() | st.text("x", max_size=2), "b": st.lists(st.booleans(), max_size=2)}
    ),
    st.sampled_from([np.array([1, 2], np.float32), np.array([3, 4], np.float32)]),
    st.sampled_from([dt.date(2026, 1, 2), dt.date(2020, 5, 6)]),
    st.sampled_from([Decimal("1.10"), Decimal("2.25")]),
    st.integers(0, 3) | st.text("a", max_size=1),
]
CELLS = st.sampled_from(KINDS).map(lambda kind: st.none() | kind | kind | kind)


@pytest.fixture
def objects(tmp_path, tiny_parts):
    (tmp_path / "own").mkdir()
    return Objects(tmp_path / "own", tmp_path / "shared")


def exactly(column):
    return hashing.pack(hashing.token(column.values())), column.type_name, sorted(column.failed)


def in_one_piece(column):
    if len(column) <= digests.BLOCK:
        return column.digest
    return digests.digest_of(column.sliced(0, 0), digests.sum_of_blocks([column]))


def in_slices(data, values):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(values)), max_size=3)))
    return [Column.of(values[a:b]) for a, b in zip([0, *cuts], [*cuts, len(values)], strict=True)]


def test_slices_of_any_lengths_and_types_make_the_same_column(objects):
    @settings(max_examples=120)
    @given(st.data(), CELLS, CELLS)
    def check(data, one, other):
        values = data.draw(st.lists(one, max_size=12)) + data.draw(st.lists(other, max_size=2))
        stored, whole = put_slices(objects, "x", in_slices(data, values)), Column.of(values)
        assert exactly(stored.whole()) == exactly(whole)
        assert stored.info.digest == in_one_piece(whole) and stored.has_digest(whole.digest)
        rows = np.array(data.draw(st.lists(st.integers(-1, len(values) - 1), max_size=9)), np.int64)
        assert exactly(stored.take(rows)) == exactly(whole.take(rows))
        assert stored.blanks().tolist() == whole.blanks().tolist()

    check()


def test_any_run_of_changes_gives_the_digest_of_its_result(objects):
    @settings(max_examples=60)
    @given(st.data(), CELLS)
    def check(data, cells):
        stored = put_slices(objects, "x", [Column.of(data.draw(st.lists(cells, min_size=6, max_size=14)))])
        for _ in range(4):
            before, rows = stored.whole(), st.integers(0, len(stored) - 1)
            values, failed = before.values(), set(before.failed)
            if data.draw(st.booleans()):
                changes = data.draw(st.dictionaries(rows, cells, max_size=3))
                fails = dict.fromkeys(data.draw(st.lists(rows, max_size=1)), Failure("no"))
                changes |= dict.fromkeys(fails)
                stored = patched(
                    objects, stored, changes, {**dict.fromkeys(changes, Mark("corrected", "")), **fails}
                )
                values, failed = (
                    [changes.get(*each) for each in enumerate(values)],
                    failed - {*changes} | {*fails},
                )
            else:
                start, stop = sorted([data.draw(rows), data.draw(rows) + 1])
                more = data.draw(st.lists(cells, min_size=1, max_size=3))
                with ColumnWriter(objects, "x", stored) as writer:
                    writer.keep(0, start)
                    writer.add(Column.of(more))
                    writer.keep(stop, len(stored))
                    stored = writer.finish()
                moved = len(more) - (stop - start)
                values[start:stop] = more
                failed = {row + (moved if row >= stop else 0) for row in failed if not start <= row < stop}
            after = stored.whole()
            assert hashing.pack(hashing.token(after.values())) == hashing.pack(hashing.token(values))
            assert set(after.failed) == failed and stored.info.failed == len(failed)
            assert stored.info.digest == in_one_piece(after)
            assert len(stored.patched[0]) <= packing.MOST_PATCHED

    check()


def test_a_long_columns_digest_is_pinned_and_tells_lookalikes_apart():
    def digest(last, **facts):
        return in_one_piece(Column.of(["ab"] * 2500 + last).but(**facts))

    assert digest(["c", "d"]) == "355ba8f513c2959b19e7dc5c95d5d4bc004fc8f4f968d10e629974e1a38368be"
    others = [["cd", ""], ["d", "c"], ["c", "d", ""], ["c", None], ["c", ""], ["c", "d", None]]
    found = [digest(["c", "d"]), *map(digest, others), digest(["c", None], failed={2501: Failure("no")})]
    assert len({*found, digest(["c", "d"], pandas="string")}) == len(found) + 1
    blocks = [[0] * 1024, [1] * 1024]
    assert in_one_piece(Column.of(blocks[0] + blocks[1])) != in_one_piece(Column.of(blocks[1] + blocks[0]))


@pytest.mark.parametrize("pieces", [5, 40])
def test_rows_in_random_order_do_not_decode_the_parts_again_and_again(tiny_parts, pieces):
    loads = []

    def load(number):
        loads.append(number)
        return pa.array([f"{number}.{row}" for row in range(10)], pa.large_string())

    cells = Pieces(pa.large_string(), [10] * pieces, [60] * pieces, load)
    for rows in np.random.default_rng(0).integers(10 * pieces, size=(300, 2)):
        assert cells.take(rows).to_pylist() == [f"{row // 10}.{row % 10}" for row in rows]
    assert len(loads) <= 3 * pieces + 2
