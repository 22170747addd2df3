"""The way back from a slip is short, and the page says what it leaves out."""

import pytest
from browsing import VALUE, expect, expect_saved, press, verdicts
from model_server import ModelServer
from support import write_docs

from tablevault import llm

REVIEW = "tables/labels/review?column=genre&queue="
LABELS = [f"card_payment_of_kind_{letter}" for letter in "abcdefghijklmn"] + ["lost_card", "lost_phone"]


@pytest.fixture
def many_labels(tv):
    write_docs(tv, 3)
    with ModelServer(lambda request: dict.fromkeys(request.schema["properties"], LABELS[0])) as server:
        genre = llm("<<docs.text[self.key]>>", model="openai/stand-in", base_url=server.url, choices=LABELS)
        tv.build("labels", rows="docs", columns={"genre": genre})


def test_a_label_with_no_number_is_found_by_its_words_and_chosen_by_key(tv, many_labels, site, page):
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator("[data-hint]")).to_contain_text("and 7 more")
    page.keyboard.type("eCard lost")
    expect(page.locator("[data-choice]")).to_have_text(["lost_card"])
    press(page, "ArrowDown", "Enter")
    page.keyboard.type("elost")
    press(page, "ArrowDown", "ArrowDown", "Enter")
    page.keyboard.type("ekind")
    expect(page.locator("[data-hint]")).to_contain_text("and 2 more")
    press(page, "ArrowUp", "ArrowUp", "Enter")
    expect_saved(page)
    assert [each[2] for each in verdicts(tv)] == ["lost_card", "lost_phone", LABELS[10]]


def test_a_narrow_window_shows_a_refusals_buttons_and_the_whole_history(many_labels, site, page):
    page.set_viewport_size({"width": 400, "height": 720})
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator(VALUE)).to_have_value(LABELS[0])
    page.keyboard.type("ezzz\n")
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


def test_a_comparison_names_the_verdicts_that_a_promoted_version_lacks(tv, build, site):
    def paired():
        return site.get("tables/labels/paired", old=old, new=new).text

    build(4, start=1, version="cheap")
    build(start=3, version="careful")
    old, new = tv.get_table_instances("labels")
    tv.confirm("labels", [1, 2], "genre", version="careful")
    assert "Not counted" not in paired()
    tv.promote("labels", "cheap")
    assert "Not counted: 2 verdicts that cheap" in paired()
    tv.refresh()
    assert "Not counted" not in paired()
    assert "<strong data-wins>2</strong>" in paired()


def test_a_search_ignores_the_spaces_around_it(build, site):
    build(6)
    assert site.get("tables/labels", q=" nonfiction ").text.count("<tr data-row") == 2
