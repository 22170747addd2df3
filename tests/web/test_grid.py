import datetime as dt
import html
import re
from decimal import Decimal
from itertools import combinations
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from support import cells, write, write_docs

from tablevault import TableVault, call
from tablevault.display import graph


def rows(site, table="t", **query):
    answer = site.get(f"tables/{table}", **query)
    assert answer.status == 200, answer.text
    return [int(each) for each in re.findall(r'data-row="(\d+)"', answer.text)]


def test_rows_are_paged_searched_filtered_and_sorted(tv, site):
    numbers = range(120)
    data = {"id": numbers, "kind": ["odd" if n % 2 else "even" for n in numbers]}
    write(tv, "t", data | {"note": [None if n == 3 else f"Note {n}%'" for n in numbers]}, "id")
    assert rows(site) == list(range(50))
    assert rows(site, page=3) == rows(site, page=99) == rows(site, row=101) == list(range(100, 120))
    assert rows(site, q="note 7%'") == [7]
    assert rows(site, q="_") == []
    assert rows(site, sort="id", order="desc", **{"is.kind": "odd", "min.id": 9, "max.id": 13.5}) == [
        13,
        11,
        9,
    ]
    assert rows(site, sort="kind", page=2)[9:12] == [118, 1, 3]
    assert rows(site, sort="note", order="desc", page=3)[-1] == 3
    assert rows(site, **{"empty.note": 1}) == [3]
    assert rows(site, **{"not.note": "Note 0%'", "max.id": 3}) == [1, 2, 3]


def test_numbers_are_filtered_exactly(tv, site):
    write(tv, "t", {"big": [2**53, 2**53 + 1], "small": np.array([0.1, 0.2], np.float32)})
    assert rows(site, **{"is.big": 2**53 + 1}) == [1]
    assert rows(site, **{"is.small": 0.1}) == [0]


def test_mixed_columns_are_sorted_and_filtered_by_their_numbers(tv, site):
    write(tv, "t", {"n": np.array([100, 9, 10.5, None], object), "x": ["n/a", 100, 9, None]})
    assert rows(site, sort="n") == [1, 2, 0, 3]
    assert rows(site, sort="x") == [2, 1, 0, 3]
    assert rows(site, **{"is.n": 9}) == rows(site, **{"min.x": 10}) == [1]
    assert (rows(site, q="n/a"), rows(site, **{"empty.x": 1})) == ([0], [3])


def test_each_bar_of_a_distribution_leads_to_the_rows_that_it_counts(tv, site):
    write(tv, "t", {"score": [0.1, 0.1, 0.35, 7.0, float("inf"), None], "kind": [*"aaabb", None]})
    text = html.unescape(site.get("tables/t").text)
    bars = re.findall(r'href="[^"?]*\?(min[^"]*)">\s*<title>(\d+) row', text)
    labels = re.findall(r'href="[^"?]*\?(is\.[^"]*)".*?class="push">(\d+)<', text, re.S)
    assert [int(count) for _, count in bars + labels] == [3, 1, 3, 2]
    for query, count in bars + labels:
        assert len(rows(site, **dict(pair.split("=") for pair in query.split("&")))) == int(count)


@pytest.mark.parametrize(
    "names", [("Name", "name"), ("_row", "b"), ('a "b"; --', "self.c?&d"), ("table", "bin")]
)
def test_any_column_name_works(tv, site, names):
    write(tv, "t", {"id": [1, 2], names[0]: [20, 10], names[1]: ["x", "y"]}, "id")
    assert rows(site, sort=names[0]) == [1, 0]
    assert rows(site, **{f"is.{names[1]}": "y"}) == [1]
    assert site.post("tables/t/correct", row=1, column=names[1], value="z").status == 200
    assert cells(tv, "t")[names[1]] == ["x", "z"]


def test_every_type_is_shown_explained_and_corrected_in_its_own_type(tv, site):
    typed = {
        "flag": (True, "false", False),
        "count": (1, str(2**53 + 1), 2**53 + 1),
        "price": (Decimal("1.50"), "2.25", Decimal("2.25")),
        "day": (dt.date(2020, 1, 2), "2021-03-04", dt.date(2021, 3, 4)),
        "code": ("x", "007", "007"),
        "tags": (["a"], '["b", "c"]', ["b", "c"]),
        "facts": ({"a": 1}, '{"a": 2}', {"a": 2}),
    }
    data = {name: pd.Series([old, None], dtype=object) for name, (old, _, _) in typed.items()}
    data |= {
        "mixed": [1, "a"],
        "bytes": [b"\xff", b""],
        "vector": [np.ones(2), np.zeros(2)],
        "void": [None] * 2,
    }
    key = {"when": [dt.datetime(2020, 1, 1, tzinfo=dt.UTC)] * 2, "part": [1, 2]}
    write(tv, "t", key | data, list(key))
    for name in key | data:
        assert sorted(rows(site, sort=name)) == [0, 1]
        assert site.get("tables/t/cell", row=0, column=name).status == 200
    assert rows(site, q="1.50") == [0]
    for name, (_, text, _) in typed.items():
        assert site.post("tables/t/correct", row=0, column=name, value=text).status == 200
    assert site.post("tables/t/correct", row=0, column="mixed", null="on").status == 200
    stored = cells(tv, "t")
    assert [stored[name][0] for name in [*typed, "mixed"]] == [*(new for _, _, new in typed.values()), None]
    refused = site.post("tables/t/correct", row=0, column="count", value="many")
    assert (refused.status, "takes a whole number" in refused.text, "int64" in refused.text) == (
        400,
        True,
        False,
    )
    refused = site.post("tables/t/correct", row=0, column="tags", value="b, c")
    assert (refused.status, "takes a list" in refused.text, "char 0" in refused.text) == (400, True, False)
    assert "int64" not in site.get("tables/t").text
    assert site.get("tables/t/compare").status == 200


def test_a_comparison_counts_what_was_spent_on_each_version_before_its_run(tv, site):
    write_docs(tv, 4)
    tv.create_code_module(
        "paid", text="import tablevault\n\ndef ask(text, price):\n    tablevault.report_usage(cost=price)\n"
    )

    def build(version, price, **options):
        columns = {"answer": call("paid.ask", text="<<docs.text[self.key]>>", price=price)}
        return tv.build("t", rows="docs", columns=columns, version=version, **options)

    build("base", 1)
    build("dear", 2, execute=False)
    tv.preview("t", "dear", rows=3)
    build("dear", 2)
    old, new = tv.get_table_instances("t")
    build("base", 5)
    page = site.get("tables/t/compare", old=old, new=new).text
    assert re.findall(r"data-cost>([^<]*)", page) == ["$4.00", "$2.00"]
    assert re.findall(r"data-spent>([^<]*)", page) == ["$4.00", "$8.00"]


def test_the_history_gives_the_reason_of_a_correction(tv, site):
    write_docs(tv, 1)
    tv.correct("docs", 0, "text", "mine", reason="a <typo>")
    assert "a &lt;typo&gt;" in site.get("history").text
    assert "No operation matches" in site.get("history", author="nobody").text


def test_a_table_with_no_rows_or_no_key_is_shown(tv, site):
    write(tv, "t", {"a": pd.Series([], dtype="int64")})
    assert "This instance has no rows" in site.get("tables/t").text
    write(tv, "t", {"a": [5]})
    assert "no primary key" in site.get("tables/t/cell", row=0, column="a").text
    assert site.get("tables/t/compare").status == 200


def test_a_correction_is_refused_when_its_cell_was_changed_meanwhile(tv, site):
    write_docs(tv, 3)
    seen = {"instance": tv.get_table_instances("docs")[0], "column": "text", "value": "mine"}
    TableVault(tv.path, "bob").correct("docs", 0, "text", "his")
    refused = site.post("tables/docs/correct", row=0, **seen)
    assert (refused.status, "bob changed it to 'his'" in refused.text) == (409, True)
    assert site.post("tables/docs/correct", row=1, **seen).status == 200
    assert cells(tv, "docs")["text"] == ["his", "mine", "text 2"]
    write_docs(tv, 3)
    assert site.post("tables/docs/correct", row=2, **seen).status == 409


def test_the_graph_keeps_boxes_apart_and_sources_to_the_left_and_survives_a_cycle():
    forward = [("a", "b"), ("a", "c"), ("b", "d"), ("a", "d"), ("x", "y")]
    drawing = graph.draw([*"dcbaxy"], [*forward, ("y", "x"), ("a", "a"), ("gone", "a")])
    assert set(drawing.paths) == {*forward, ("y", "x")}
    assert all(drawing.boxes[source][0] < drawing.boxes[target][0] for source, target in forward)
    for (x, y, _), (other_x, other_y, _) in combinations(drawing.boxes.values(), 2):
        assert abs(x - other_x) > graph.NODE_WIDTH or abs(y - other_y) > graph.NODE_HEIGHT


def test_an_empty_vault_says_what_to_do(site):
    assert "This vault has no tables yet" in site.get().text
    assert site.get("history").status == 200


def test_dates_times_and_booleans_are_filtered_as_what_they_are(tv, site):
    def zoned(zone):
        return [dt.datetime(2020, 5, day, 0, 30, tzinfo=zone) for day in (6, 7)]

    data = {
        "id": [1000, 20],
        "flag": [True, False],
        "day": [dt.date(2020, 5, 6), dt.date(2020, 5, 7)],
        "naive": pd.to_datetime(["2020-05-06 00:00", "2020-05-07 09:15"]),
        "paris": zoned(ZoneInfo("Europe/Paris")),
        "offset": zoned(dt.timezone(dt.timedelta(hours=5, minutes=30))),
        "clock": [dt.time(9), dt.time(14, 30)],
    }
    write(tv, "t", data, "id")
    first = {
        f"{test}.{name}": "2020-05-06"
        for test in ("is", "max")
        for name in ("day", "naive", "paris", "offset")
    }
    first |= {"is.flag": "True", "not.flag": "no", "is.id": "1,000", "is.clock": "09:00", "q": "05-06 00:30"}
    for name, value in [*first.items(), ("is.paris", "2020-05-06 00:30"), ("is.paris", "2020-05-05T22:30Z")]:
        assert rows(site, **{name: value}) == [0], name
    shown = "2020-05-06 00:30:00+02:00"
    assert f">{shown}</td>" in site.get("tables/t").text
    assert f'"text": "{shown}"' in site.get("tables/t/cell", row=0, column="paris").text
    assert "a date, such as" in site.get("tables/t", **{"is.day": "May"}).text


def test_a_second_contains_narrows_the_first_and_distributions_follow_the_search(tv, site):
    texts = ["wolf and fox", "wolf alone", "fox alone", "a wolf"]
    write(tv, "t", {"text": [each + " ." * 40 for each in texts], "kind": [*"abbb"], "size": [1, 2, 90, 4]})
    added = site.get("tables/t", by="text", test="has", value="fox", **{"has.text": "wolf"})
    query = parse_qs(urlsplit(added.headers["Location"]).query)
    assert (query, rows(site, **query)) == ({"has.text": ["wolf", "fox"]}, [0])
    page = site.get("tables/t", q="wolf").text
    assert re.findall(r'<span>(\w)</span><span class="push">(\d)', page) == [("b", "2"), ("a", "1")]
    assert '<div class="ends"><span>1</span><span>4</span>' in page


def test_confirmed_and_corrected_cells_filter_apart_by_column(tv, build, site):
    build(4)
    tv.confirm("labels", 0, "genre")
    tv.correct("labels", 1, "genre", "essay")
    tv.correct("labels", 2, "summary", "mine")
    names = ("confirmed.genre", "corrected.genre", "corrected.summary", "unchecked.genre", "failed.genre")
    assert [rows(site, "labels", **{name: 1}) for name in names] == [[0], [1], [2], [2, 3], []]
    assert rows(site, "labels", show="corrected") == [1, 2]


def test_a_source_column_is_shown_by_key_as_it_was_read(tv, site):
    write_docs(tv, 4)
    tv.build("t", rows="SELECT id, id * 2 AS twice FROM docs WHERE id > 1 ORDER BY id DESC")
    tv.correct("docs", 3, "text", "changed since")
    page = site.get("tables/t", source="docs.text").text
    assert re.findall(r'role="gridcell"[^>]*>([^<]*)', page) == ["3", "text 3", "6", "2", "text 2", "4"]


def test_no_page_of_the_grid_or_the_review_view_reads_a_whole_column(tv, site, monkeypatch):
    write(tv, "t", {"id": range(3000), "kind": [*"ab"] * 1500, "size": range(3000)}, "id")
    sizes = []
    for name in ("get_arrow", "get_dataframe", "sql", "get_verdicts"):

        def counted(*args, read=getattr(tv, name), **options):  # noqa: B008
            sizes.append(len(found := read(*args, **options)))
            return found

        monkeypatch.setattr(tv, name, counted)
    assert rows(site, sort="size", order="desc", row=0, q="a")[-1] == 0
    for path in ("tables/t", "tables/t/review", "tables/t/queue"):
        assert site.get(path).status == 200
    assert 0 < max(sizes) <= 1000


def test_an_artifact_is_shown_by_its_name_wherever_the_vault_keeps_it(tv, site, tmp_path):
    for name in ("a.txt", "b.txt", "c.txt"):
        (tmp_path / name).write_text(f"in {name}")
    data = {"id": [0, 1], "file": [str(tmp_path / name) for name in ("a.txt", "b.txt")]}
    write(tv, "t", data, "id", dtypes={"file": "artifact_string"})
    tv.correct("t", 1, "file", str(tmp_path / "c.txt"))
    assert re.findall(r'role="gridcell"[^>]*>([^<]*)', site.get("tables/t").text) == [
        "0",
        "a.txt",
        "1",
        "c.txt",
    ]
