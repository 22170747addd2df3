"""Spend, the history, and the state of each table."""

import datetime as dt
import html
import re
from decimal import Decimal

import pytest
from support import module, write, write_docs

from tablevault import BudgetError, ExecutionError, call


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def spend(site):
    ways = re.findall(r'data-way="(\w+)".*?<tbody>(.*?)</tbody>', site.get("spend").text, re.S)
    return {way: dict(re.findall(r"(\S.*?) \$([\d.]+)", words(rows))) for way, rows in ways}


def test_spend_is_broken_down_five_ways_that_each_add_up(tv, bob, label, site):
    label()
    write_docs(tv, 1, "one")
    module(tv, "import tablevault\ndef ask(text):\n    tablevault.report_usage(cost=1 / 3)")
    asked = call("work.ask", text="<<one.text[self.key]>>")
    bob.build("thirds", rows="one", columns=dict.fromkeys("abc", asked), version="try", execute=False)
    bob.preview("thirds", "try")
    found, total = spend(site), re.search(r'id="spend">\$([\d.]+)', site.get().text)[1]
    assert {way: sorted(parts) for way, parts in found.items()} == {
        "table": ["labels", "thirds"],
        "version": ["labels (base)", "thirds (try)"],
        "column": ["labels.genre", "thirds.a", "thirds.b", "thirds.c"],
        "model": ["no model", "stand-in"],
        "author": ["alice", "bob"],
    }
    assert {sum(map(Decimal, parts.values())) for parts in found.values()} == {Decimal(total)}
    assert total == f"{tv.sql('SELECT sum(cost) FROM _calls').iloc[0, 0]:.2f}"


def test_the_history_counts_a_resumed_run_once_and_says_what_changed_across_a_rename(tv, bob, build, site):
    with pytest.raises(BudgetError):
        build(20, version="short", max_cost=1)
    bob.resume_process(*tv.get_active_processes(), max_cost=100)
    tv.correct("labels", 0, "genre", "essay")
    tv.correct("labels", 0, "genre", "poem")
    tv.rename_table("labels", "genres")
    tv.confirm("genres", 5, "genre")
    tv.withdraw_correction("genres", 0, "genre")
    for name in ("genres", "labels"):
        page = site.get("history", table=name).text
        assert (
            re.findall(r"data-cost>(\$[\d.]+)", page) == re.findall(r'id="total">([^<]*)', page) == ["$10.00"]
        )
        for fact in (
            "genre of 0 : “fiction” → “essay”",
            "genre of 0 : “essay” → “poem”",
            "genre of 0 : “poem” → “fiction”",
            "genre of 5 : confirmed as “nonfiction”",
            "labels → genres",
            "build genres version short then named labels",
            "resumed by bob",
        ):
            assert fact in words(page)
    assert "paused by" not in page and re.search(r"paused, [^<]*: [^<]*\$1", page)
    assert "1 operation" in words(site.get("history", author="bob").text)
    for author, cost in spend(site)["author"].items():
        assert f'id="total">${cost}<' in site.get("history", author=author).text
        assert f"{author} ${cost}" in words(page)


def test_the_history_shows_values_as_the_grid_does(tv, site):
    day, noon, tag = dt.date(2024, 5, 6), dt.datetime(2024, 5, 6, 12), '{"$date":"2020-01-01"}'
    write(tv, "t", {"day": [day], "time": [noon], "text": ["plain"]}, "day")
    tv.correct("t", day, "time", noon.replace(hour=13))
    tv.correct("t", day, "text", tag)
    page = words(site.get("history").text)
    assert "time of 2024-05-06 : “2024-05-06 12:00:00” → “2024-05-06 13:00:00”" in page
    assert f"“plain” → “{tag}”" in page


def test_a_failed_run_stays_on_the_overview_with_its_error_until_it_is_run_again(tv, build, site):
    write_docs(tv, 2)
    columns = {"genre": call("work.genre", text="<<docs.text[self.key]>>", start=0, broken=[1])}
    with pytest.raises(ExecutionError):
        tv.build("labels", rows="docs", columns=columns)
    assert re.search("labels failed build of base by alice.*no answer", words(site.get().text))
    build()
    assert "no answer" not in site.get("operations").text


def test_the_overview_has_versions_and_whole_names_and_a_table_says_that_it_is_stale(tv, build, site):
    build(2, version="short")
    build(version="long")
    tv.promote("labels", "short")
    names = [f"customer_support_intents_{end}" for end in ("train", "test")]
    for name in names:
        write_docs(tv, 1, name)
    page = site.get().text
    assert "labels short current long" in words(page)
    assert set(names) <= set(re.findall(r'class="name"[^>]*>([^<]*)', page))
    assert f">{names[0]}</a>" in site.get(f"tables/{names[0]}").text.partition("</nav>")[0]
    shown = words(site.get("tables/labels").text)
    assert "Stale" not in shown and "latest: short" in shown and "earlier instance" not in shown
    tv.correct("docs", 0, "text", "text 0 anew")
    assert 'Stale: "docs" has changed (text)' in words(site.get("tables/labels").text)


def test_a_query_shows_its_text_the_rows_it_left_out_and_how_it_is_traced(tv, build, site):
    build(3, broken=[1])
    with pytest.warns(match="left out"):
        tv.build("tales", rows="SELECT id, genre FROM labels WHERE genre = 'fiction'")
    tv.build("ranks", rows="SELECT id FROM docs EXCEPT SELECT 1", primary_key="id")
    page = words(site.get("tables/tales").text)
    for fact in ("come from a query", "traced to their source cells", "left out 1 row", "WHERE genre = "):
        assert fact in page
    assert "traced only by column" in site.get("tables/ranks").text
    assert "Traced by column" in site.get("tables/ranks/cell", row=0, column="id").text
    assert "tales query" in words(site.get().text)


def test_a_deleted_table_says_who_deleted_it(tv, bob, site):
    write(tv, "t", {"a": [1]})
    bob.delete_table("t")
    for path in ("tables/t", "tables/t/review", "tables/t/compare"):
        answer = site.get(path, {"Accept": "text/html"})
        assert (answer.status, 'The table "t" was deleted by bob' in words(answer.text)) == (404, True)
    assert "delete table t" in words(site.get("history", table="t").text)


def test_the_history_says_why_a_second_verdict_changed_nothing(tv, site):
    write_docs(tv, 2)
    tv.confirm("docs", 0, "text")
    again = tv.confirm("docs", 0, "text")
    assert "1 had been corrected or confirmed already" in site.get("history", process_id=again).text
    tv.correct("docs", 1, "text", "other")
    tv.correct("docs", 1, "text", "other")
    details = re.findall(r'<td class="details">(.*?)</td>', site.get("history").text, re.S)
    assert [bool(words(each)) for each in details[:4]] == [True] * 4


@pytest.mark.parametrize("page", ["tables/bare", "tables/bare/review", "tables/bare/compare"])
def test_a_table_with_no_instance_says_so_and_what_to_do(tv, site, page):
    tv.create_table("bare")
    text = words(site.get(page, {"Accept": "text/html"}).text)
    assert "No instance yet" in text and "ingest or build" in text and "Not found" not in text
