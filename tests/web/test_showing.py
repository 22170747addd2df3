"""Quotes in their source, an agent's steps, kept cells, failed checks, and the labels' shares."""

import html
import re

import pandas as pd
import pytest
from model_server import calling
from support import write, write_docs

from tablevault import CheckError, extract, llm


def words(answer):
    assert answer.status == 200, answer.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())


def marks(answer):
    return [html.unescape(each) for each in re.findall("<mark>(.*?)</mark>", answer.text, re.S)]


def test_a_quote_is_highlighted_on_its_page_for_the_list_and_for_its_row(tv, site, server, model):
    pages = ["😀 Nothing here.", "", f"{'So it goes. ' * 50}Pay <b>5</b>. Pay", "7 now. The end."]
    write(tv, "docs", {"id": [1], "pages": [pages]}, "id")
    server.answer = lambda _: {"records": [{"quote": "Pay <b>5</b>."}, {"quote": "Pay 7 now."}]}
    tv.build("read", rows="docs", columns={"fees": extract("{pages}", **model)})
    tv.build("fees", rows="read", explode="fees", spread=True)

    panel, card = (site.get(f"tables/read/{route}", row=0, column="fees") for route in ("cell", "queue"))
    assert marks(panel) == marks(card) == ["Pay <b>5</b>.", "Pay", "7 now."]
    assert "page 1 of 4 😀 Nothing here." in words(card) and "page 1 of 4" not in words(panel)
    for route in ("cell", "queue"):
        row = site.get(f"tables/fees/{route}", row=0, column="page")
        assert marks(row) == ["Pay <b>5</b>."] and "<b>" not in row.text
        assert re.findall(r"page (\d) of 4", words(row)) == ["3"]
    tv.correct("fees", (1, 0), "quote", "Pay 6.")
    assert marks(site.get("tables/fees/cell", row=0, column="quote")) == []


def look(word: str):
    """Look a word up."""
    if word == "boom":
        raise KeyError(word)
    return f"<i>{word}</i>"


def cites(answer):
    if "[1]" not in answer:
        raise ValueError("no source")


def test_an_agents_steps_read_as_a_conversation(tv, site, server, model):
    turns = iter([calling("look", word="rent"), calling("look", word="boom"), "Monthly.", "Monthly [1]."])
    server.answer = lambda _: next(turns)
    write_docs(tv, 1)
    tv.build("out", rows="docs", columns={"y": llm("When? {text}", tools=[look], validate=cites, **model)})
    said = words(site.get("tables/out/cell", row=0, column="y"))
    turn, cost = "openai/gpt-4o-mini", r"\d+ tokens? in, \d+ out · \$[\d.]+"
    assert re.sub(cost, "COST", said[said.index("6 steps") : said.index(" Source cells")]) == (
        f'6 steps {turn} calls look COST look(word="rent") <i>rent</i> '
        f"{turn} calls look COST look(word=\"boom\") KeyError: 'boom' {turn} COST Monthly. "
        f"To the model That answer was rejected: no source Answer again. {turn} COST Monthly [1]."
    )


def test_kept_cells_are_set_apart_and_the_shares_have_intervals(tv, site, server, model):
    server.answer = lambda request: dict.fromkeys(request.schema["properties"], "a")
    for rows, prompt in ((2, "Old {text}"), (3, "New {text}")):
        write_docs(tv, rows)
        column = llm(prompt, choices=["a", "b"], **model).options(keep_answers=True)
        tv.build("out", rows="docs", columns={"y": column})
    grid = site.get("tables/out", **{"kept.y": 1})
    assert grid.text.count('data-state="kept"') == 2 and "of 2 rows" in words(grid)
    overview = words(site.get())
    assert "2 kept" in overview and "current" not in overview
    panel = site.get("tables/out/cell", row=0, column="y")
    assert "Kept from an earlier instance" in words(panel) and tv.get_table_instances("out")[0] in panel.text
    tv.confirm("out", int(tv.get_verdicts("out", "y", sample=1)["row"][0]), "y")
    assert re.search(r"a \d+% \(\d+% to 100%\)", words(site.get("tables/out/progress", column="y")))


def test_failed_checks_show_their_rows_and_a_rejected_version_takes_no_promotion_or_verdict(tv, site):
    def ingest(table, *names):
        rows = pd.DataFrame({"id": range(len(names)), "name": names})
        tv.ingest(table, rows, primary_key="id", checks="length(name) < 4")

    ingest("people", "Al")
    for table in ("people", "never"):
        with pytest.raises(CheckError):
            ingest(table, "Al", "<b>Zelda</b>")
        rejected = tv.get_table_instances(table)[-1]
        assert f"The last write of {table} fails 1 check , so it was kept from" in words(site.get())
        faults = site.get(f"tables/{table}/checks")
        assert "fails for 1 row. id name 1 <b>Zelda</b>" in words(faults) and rejected in faults.text
        grid = site.get(f"tables/{table}", instance=rejected)
        assert "This instance fails 1 check" in words(grid) and 'id="editor"' not in grid.text
    assert "The last write of people fails" in words(site.get("tables/people"))
    assert "Zelda" in words(site.get("tables/never"))
    compared = site.get("tables/people/compare")
    assert "Old: base-rejected rejected" in words(compared) and "data-promote" not in compared.text
    refusal = site.post("tables/people/promote", version="base-rejected")
    assert refusal.status == 400 and "nothing was promoted" in refusal.text
    refusal = site.post("tables/never/correct", row=1, column="name", value="Zo")
    assert refusal.status == 400 and "kept from readers" in refusal.text
