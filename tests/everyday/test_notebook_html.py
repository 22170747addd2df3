"""What IPython's formatter makes of each result. `test_notebook.py` has a real kernel."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import msgspec
import numpy as np
import pandas as pd
import pytest
from IPython.core.events import EventManager, available_events
from IPython.core.formatters import DisplayFormatter
from ruamel.yaml import YAML
from support import write, write_docs

from tablevault import TableVault, call
from tablevault.store import disk

MARKUP = '<img src="x.png"> & $5 or $6'
TEXT = "<<docs.text[self.key]>>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.text, self._open = [], [], "", None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        assert tag not in ("img", "script", "link") and not {"src", "href"} & dict(attrs).keys()
        self.tags.append(tag)
        self._open = tag
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        if self._open in ("td", "th"):
            self.rows[-1].append(data.strip())
        if self._open != "style":
            self.text += data


@pytest.fixture
def shell(monkeypatch):
    """IPython's own formatter and events, without a whole shell, which would alter the builtins."""

    class Shell:
        display_formatter = DisplayFormatter()
        events = EventManager(None, available_events)

    monkeypatch.setattr("IPython.get_ipython", lambda: Shell)
    return Shell


@pytest.fixture
def html(shell):
    return lambda value: shell.display_formatter.format(value)[0].get("text/html")


@pytest.fixture
def tv(shell, tmp_path):
    return TableVault(tmp_path / "vault", author="alice")


def size(text):
    return "long" if len(text) > 6 else "short"


def build(tv, function=size, **options):
    return tv.build("sizes", rows="docs", columns={"size": call(function, text=TEXT)}, **options)


def test_a_write_gives_a_plain_str_that_shows_as_its_summary_and_first_rows(tv, html, tmp_path):
    done = write_docs(tv, dict.fromkeys(range(7), MARKUP))
    assert type(done) is str and msgspec.json.encode(done).decode() == json.dumps(done)
    YAML(typ="safe").dump(done, tmp_path / "id.yaml")
    page = Page(html(done))
    assert page.rows == [["id", "text"], *([str(number), MARKUP] for number in range(5))]
    assert (
        "docs: succeeded, 7 rows" in page.text and "The first 5 of 7 rows" in page.text and done in page.text
    )

    build(tv)
    write_docs(tv, {1: "a"})
    refreshed = tv.refresh()
    assert type(refreshed) is list and Page(html(refreshed)).rows == [
        ["id", "text", "size"],
        ["1", "a", "short"],
    ]
    tv.delete_instance("docs", tv.get_process(done).instance_id)
    assert "docs: succeeded" in Page(html(done)).text and not Page(html(done)).rows


def test_artifacts_show_by_name_and_vectors_by_length(tv, html, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text("one")
    assert Page(html(tv.ingest("files", tmp_path / "in"))).rows[1] == ["a.txt", "a.txt", "one"]
    done = write(tv, "odd", {"v": [np.ones(3), None], "s": pd.Series(["\ud800", "\u202e"], dtype=object)})
    assert Page(html(done)).rows[1:] == [["<vector of 3 numbers>", "\\ud800"], ["null", "\\u202e"]]


def test_failed_and_corrected_cells_say_so(tv, html):
    write_docs(tv, {1: "", 2: "b"})
    build(tv, lambda text: text[0], on_error="continue")
    page = Page(html(tv.correct("sizes", 2, "size", "c")))
    assert page.rows[1][1].startswith("failed: IndexError") and "c (corrected)" in page.text


def test_other_values_show_as_they_did(shell, html, tmp_path, capsys):
    class Rows(list):
        def _repr_html_(self):
            return "own"

    shell.display_formatter.formatters["text/html"].for_type(str, lambda text: text.upper())
    tv = TableVault(tmp_path / "vault", author="alice")
    done, frame = write_docs(tv, 1), pd.DataFrame({"change": [1]})
    assert (html("op_x"), html(Rows([done])), html(frame)) == ("OP_X", "own", frame._repr_html_())
    assert [html(each) for each in ([], [done, 1], [[done]], [np.ones(2)])] == [None] * 4
    tv._actor.store.catalog.close()  # Windows removes no open file
    disk.remove(tv.path)
    assert html("op_y") == "OP_Y" and not tv.path.exists()
    assert "Error" not in "".join(capsys.readouterr())


def test_the_vault_a_plan_and_the_lineage(tv, html):
    assert "0 tables" in Page(html(tv)).text
    write_docs(tv, 2)
    build(tv)
    write_docs(tv, 3)
    assert [row[:4] for row in Page(html(tv)).rows[1:]] == [
        ["docs", "base", "3", "current"],
        ["sizes", "base", "2", "stale"],
    ]
    assert Page(html(tv.plan())).rows[1] == ["sizes.size", "1", "2", "$0.00", "1 new rows"]
    page = Page(html(tv.lineage()))
    assert (
        page.tags.count("rect") == 2 and "sizes reads docs" in page.text and "size <- docs.text" in page.text
    )


def test_a_score_has_its_confusions(tv, html):
    write(
        tv,
        "docs",
        {"id": [1, 2, 3], "text": ["a", "b", "a long one"], "gold": ["short", MARKUP, "long"]},
        "id",
    )
    build(tv, execute=False)
    score = tv.score("sizes", gold="<<docs.gold[self.key]>>")
    page = Page(html(score))
    assert "agrees with 2 of 3 gold labels" in page.text
    assert sorted(page.rows[0][1:]) == sorted(["short", MARKUP, "long"])
    [row, *_] = (row for row in page.rows if row[0] == MARKUP)
    assert dict(zip(page.rows[0][1:], row[1:], strict=True)) == {"short": "1", MARKUP: "0", "long": "0"}
    assert ["short", "50.0%", "100.0%", "1"] in page.rows and ["2", "size", MARKUP, "short"] in page.rows

    failed = {**score.cells[0], "got": None, "agrees": False, "error": "refused"}
    assert Page(html(replace(score, cells=(failed,)))).rows[0][-1] == "no answer"
    many = tuple({**failed, "expected": f"l{number}", "got": "x", "error": None} for number in range(300))
    page = Page(html(replace(score, cells=many)))
    assert page.rows[:2] == [["expected", "answered", "cells"], ["l0", "x", "1"]]
    assert "The commonest 100 of 300" in page.text


def test_an_explanation_unfolds_to_whole_texts(tv, html):
    write_docs(tv, {1: f"{MARKUP} {'word ' * 50}end"})
    build(tv)
    cell = tv.explain("sizes", 1, "size")
    page = Page(html(cell))
    assert all(line.lstrip("│├└─ ") in page.text for line in str(cell).splitlines())
    assert "details" in page.tags and "word end" in page.text and "word end" not in str(cell)


def test_a_diff_has_its_cells_and_its_code(tv, html):
    write_docs(tv, {1: MARKUP})
    build(tv)
    build(tv, lambda text: text)
    changes = tv.diff("sizes")
    page = Page(html(changes))
    assert type(changes) is pd.DataFrame and page.rows[1] == ["1", "size", "long", MARKUP, "changed"]
    assert "-def size(text):" in page.text
    assert "No cell differs" in Page(html(changes.iloc[:0])).text


def test_an_explanation_gives_a_vector_by_its_length_in_every_form(tv, html):
    write(tv, "docs", {"id": [1, 2], "vector": [np.full(4, 0.125), np.full(4, 0.125)]}, "id")
    count = call(lambda own, every: len(every), own="<<docs.vector[self.key]>>", every="<<docs.vector>>")
    tv.build("out", rows="docs", columns={"count": count})
    cell = tv.explain("out", 1, "count")
    for form in (str(cell), Page(html(cell)).text, json.dumps(cell.to_dict())):
        assert "<vector of 4 numbers>" in form and "0.125" not in form
    assert (
        cell.to_dict(vectors=True)["call"]["arguments"]["own"] == cell.inputs[0].value.tolist() == [0.125] * 4
    )
