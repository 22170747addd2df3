"""The way back from a slip is short, and the page says what it leaves out."""

import pytest
from browsing import VALUE, expect, expect_saved, press, verdicts
from model_server import ModelServer
from support import write, write_docs

from tablevault import llm

REVIEW = "tables/labels/review?column=genre&queue="
LABELS = [f"card_payment_of_kind_{letter}" for letter in "abcdefghijklmn"]
LABELS += ["lost_card", "lost_phone", "request_refund", "balance_not_updated"]


@pytest.fixture
def many_labels(tv):
    write_docs(tv, 5)
    with ModelServer(lambda request: dict.fromkeys(request.schema["properties"], LABELS[0])) as server:
        genre = llm("<<docs.text[self.key]>>", model="openai/stand-in", base_url=server.url, choices=LABELS)
        tv.build("labels", rows="docs", columns={"genre": genre})


def test_typing_finds_a_label_and_runs_no_command(tv, many_labels, site, page):
    page.set_viewport_size({"width": 800, "height": 720})
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator("[data-hint]")).to_contain_text("and 9 more")
    page.get_by_role("button", name="List all").click()
    expect(page.locator("[data-choice]")).to_contain_text(LABELS)
    assert page.locator("[data-choice]").evaluate_all(
        "all => all.every((e) => e.scrollWidth <= e.clientWidth)"
    )
    page.get_by_role("button", name="List fewer").click()
    page.keyboard.type("refund\nupdated\nCard lost")
    expect(page.locator("[data-choice]")).to_have_text(["lost_card"])
    page.keyboard.type("\nlost\n")
    expect(page.locator("#toast")).to_contain_text("no single label")
    press(page, "ArrowDown", "ArrowDown", "Enter", "2", "Control+z")
    page.keyboard.type("kind")
    expect(page.locator("[data-hint]")).to_contain_text("and 2 more")
    press(page, "ArrowUp", "ArrowUp", "Enter")
    expect_saved(page)
    labels = ["request_refund", "balance_not_updated", "lost_card", "lost_phone", LABELS[10]]
    assert [each[2:] for each in verdicts(tv)] == [(label, "", False) for label in labels]


def test_a_narrow_window_shows_a_refusals_buttons_and_the_whole_history(many_labels, site, page):
    page.set_viewport_size({"width": 400, "height": 720})
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator(VALUE)).to_have_value(LABELS[0])
    page.keyboard.type("q\n")  # just one label has that letter, but it may be a stray key
    expect(page.locator("#toast")).to_contain_text("no single label")
    page.get_by_role("button", name="Use as typed").click()
    discard = page.get_by_role("button", name="Discard")
    expect(discard).to_be_in_viewport(ratio=1)
    discard.click()
    page.goto(f"{site.url}history")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_refused_value_is_in_the_form_again_from_another_page(tv, build, site, page):
    build(4)
    page.goto(f"{site.url}tables/labels?row=0&column=genre")
    page.keyboard.type("efictoin")
    press(page, "Tab")
    page.keyboard.type("as I read it\n")
    expect(page.locator(".problem")).to_contain_text("Did you mean")
    tv.correct("labels", 2, "genre", "essay")
    page.get_by_role("link", name="History").click()
    page.get_by_role("link", name="Go to it").click()
    expect(page.locator(VALUE)).to_have_value("fictoin")
    assert page.url == f"{site.url}tables/labels?row=0&column=genre"
    page.keyboard.type("essay\n")
    expect_saved(page)
    assert verdicts(tv)[-1] == (0, "genre", "essay", "as I read it", False)


def test_a_link_to_a_cell_follows_verdicts_but_not_a_new_run(tv, build, site):
    build(4)
    cell = {"instance": tv.get_table_instances("labels")[-1], "row": 1, "column": "genre", "follow": 1}
    assert "follow=1" in site.get("tables/labels/queue", column="genre", queue="unchecked").text
    tv.confirm("labels", 0, "genre")
    assert site.get("tables/labels", **cell).headers["location"].endswith("labels?row=1&column=genre")
    build(start=1)
    assert cell["instance"] in site.get("tables/labels", **cell).headers["location"]


def test_a_warning_about_a_row_does_not_stay_over_the_next(build, site, page):
    build(4, broken=[0])
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator("[data-error]")).to_be_visible()
    press(page, "Enter")
    expect(page.locator("#toast")).to_contain_text("A failed cell has no value")
    page.locator("[data-choice]").click()
    assert page.locator("#toast").text_content() == ""
    expect_saved(page)


def test_a_comparison_names_the_verdicts_that_the_promoted_version_lacks(tv, build, site):
    def paired():
        return site.get("tables/labels/paired", old=old, new=new).text

    build(4, start=1, version="cheap")
    build(start=3, version="careful")
    old, new = tv.get_table_instances("labels")
    tv.confirm("labels", 1, "genre", version="careful")
    tv.promote("labels", "cheap")
    assert "Not counted" not in paired()
    tv.confirm("labels", 2, "genre", version="careful")
    assert "Not counted: 1 verdict that cheap" in paired()
    tv.refresh()
    assert "Not counted" not in paired()
    assert "<strong data-wins>2</strong>" in paired()


def test_a_group_lists_all_its_source_rows(tv, site, page):
    write_docs(tv, 45)
    tv.build(
        "labels", rows="SELECT 'all' AS name, max(text) AS last FROM docs GROUP BY ALL", primary_key="name"
    )
    page.goto(f"{site.url}tables/labels?row=0&column=last")
    page.get_by_role("link", name="Show all").click()
    expect(page.locator("#explanation .source")).to_have_count(45)
    page.goto(f"{site.url}tables/labels/review?column=last")
    page.get_by_role("button", name="Show all").click()
    expect(page.locator("#source .text")).to_have_text([f"text {row}" for row in range(45)])


def test_a_search_ignores_spaces_and_covers_the_source_columns_on_show(tv, build, site):
    def found(**query):
        return site.get("tables/labels", **query).text.count("<tr data-row")

    write(tv, "docs", {"id": [0, 1, 5], "text": ["text 0", "text 1", "text 5"], "shelf": list("xzz")}, "id")
    build()
    assert found(q=" nonfiction ") == 1
    assert (found(q="z"), found(q="z", source="docs.shelf")) == (0, 2)
    tv.confirm("labels", 0, "genre")
    tv.correct("labels", 1, "genre", "essay")
    assert (found(**{"checked.genre": 1}), found(**{"unchecked.genre": 1})) == (2, 1)
