"""For every form of reference, `explain` gives the arguments that the function received."""

import pandas as pd
import pytest
from support import column, draft, module, write

WORK = """
def plain(value):
    if hasattr(value, "columns"):
        return {name: cells.tolist() for name, cells in value.items()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def seen(given):
    return repr(plain(given))


def first(text):
    return text[0]


def later(seen):
    return len(seen)
"""
FORMS = [
    "<<docs>>",
    "<<docs.text>>",
    "<<docs.{id, text}>>",
    "<<docs(base).text[self.key]>>",
    "<<docs[self.key]>>",
    "<<docs.text[index]>>",
    "<<docs.text[index::0:self.index]>>",
    "<<docs.text[id::2]>>",
    "<<docs.text[id::2:4]>>",
    "<<docs.text[kind::<<docs.kind[self.key]>>]>>",
    "<<docs.<<docs.pick[self.key]>>[self.key]>>",
    "<<self>>",
    "<<self[index]>>",
    "<<self[index::0:self.index]>>",
    "<<self.key>>",
    "<<self.index>>",
    "<<self.initial>>",
    "<<self.initial[index]>>",
    "<<self.{id, initial}[index]>>",
    "<<self.seen[index::0:self.index]>>",
    "~table~ by ~author~: <<docs.text[self.key]>> and <<docs.id>>",
    ["<<self.key>>", {"row": "<<self[index]>>"}],
]


@pytest.fixture
def tv(tv):
    docs = {"id": [1, 2, 3], "text": ["ant", "bee", "cow"], "kind": ["a", "b", "a"]}
    write(tv, "docs", pd.DataFrame({**docs, "pick": ["text", "kind", "text"]}), "id")
    module(tv, WORK)
    return tv


def build(tv, form):
    builders = {
        "initial": column("initial", "first"),
        "seen": column("seen", "seen", {"given": form}, return_type="row-wise"),
        "later": column("later", "later", {"seen": "<<self.seen[index]>>"}),
    }
    draft(tv, "made", **builders)
    tv.execute_instance("made")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_arguments_are_what_the_function_received(tv, form):
    build(tv, form)
    for key in (1, 2, 3):
        cell = tv.explain("made", key, "seen")
        assert repr(cell.call.arguments["given"]) == cell.value


def test_the_own_row_lists_neither_the_cell_itself_nor_a_later_column(tv):
    build(tv, "<<self[index]>>")
    assert [each.column for each in tv.explain("made", 2, "seen").inputs] == ["id", "initial"]
