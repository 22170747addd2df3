"""The page never writes what the user did not mean."""

import os
import time

import pytest
from browsing import CHOSEN, VALUE, cell, expect, expect_saved, press, set_clock, verdicts
from support import cells

GENRE = "tables/labels?row={}&column=genre"


def test_keys_typed_during_a_save_land_on_the_rows_they_were_meant_for(tv, build, site, served, page):
    build(6)
    page.goto(site.url + GENRE.format(0))
    with served.holding("correct", "confirm", "explain"):
        page.keyboard.type("2\n2real speech\n2\n1\n1\n")
        expect(page.locator("#saving")).to_have_text("Saving 5…")
        expect(page.locator("td.pending")).to_have_text(["nonfiction"] * 3 + ["fiction"] * 2)
        assert verdicts(tv) == []
    expect_saved(page)
    assert verdicts(tv) == [
        (0, "genre", "nonfiction", "", False),
        (1, "genre", "nonfiction", "real speech", False),
        (2, "genre", "nonfiction", "real speech", False),
        (3, "genre", "fiction", "", True),
        (4, "genre", "fiction", "real speech", False),
    ]
    expect(page.locator("#state .tally")).to_have_text("genre 4 corrected 1 confirmed")


def test_keys_wait_for_the_next_page_and_no_row_of_a_filter_is_passed_over(tv, build, site, served, page):
    build(54, start=52)
    page.goto(site.url + GENRE.format(48) + "&is.genre=fiction")
    set_clock(page, 0)
    page.keyboard.type("2\n")
    expect_saved(page)
    with served.holding("status"):
        page.keyboard.type("2\n2over the page\n2\n")
        page.keyboard.type("1real speech\n")  # there is no next row
    expect(page.locator("#toast")).to_contain_text("That was the last row")
    expect_saved(page)
    assert [each[::3] for each in verdicts(tv)] == [
        (48, ""),
        (49, ""),
        (50, "over the page"),
        (51, "over the page"),
    ]
    assert set(cells(tv, "labels")["genre"][48:]) == {"nonfiction"}


def test_text_typed_outside_a_field_runs_no_command(tv, build, site, page):
    build(6)
    page.goto(site.url + GENRE.format(0))
    page.evaluate(
        "addEventListener('keydown', (e) => Object.defineProperty(e, 'timeStamp', {value: 1}), true)"
    )
    for text, message in (("real speech\n", "is not a key here"), ("7 the end\n", "has no label 7")):
        page.keyboard.type(text)
        expect(page.locator("#toast")).to_contain_text(message)
        press(page, "ArrowDown")
    expect(page.locator("[data-key]").last).to_have_text("id: 2")
    expect(page.locator("#saving")).to_be_empty()


def test_two_tabs_never_overwrite_each_other_unseen(tv, build, site, served, open_tab):
    build(6)
    tv.correct("labels", 1, "summary", "same")
    tv.correct("labels", 2, "summary", "old")
    one, other = open_tab(), open_tab()
    for tab in (one, other):
        tab.goto(f"{site.url}tables/labels?row=0&column=summary")
    with served.holding():
        for tab, text in ((one, "first"), (other, "second")):
            tab.bring_to_front()
            tab.keyboard.type(f"e{text}\n")
    for tab in (one, other):
        expect(tab.locator("#saving")).not_to_contain_text("Saving")
    kept = cells(tv, "labels")["summary"][0]
    winner, loser, lost = (one, other, "second") if kept == "first" else (other, one, "first")
    expect_saved(winner)
    expect(loser.locator(".problem")).to_contain_text(f"“{lost}”")
    expect(loser.locator(".problem")).to_contain_text(f"alice changed it to '{kept}'")
    expect(loser.locator(CHOSEN)).to_have_text("same")
    loser.bring_to_front()
    loser.get_by_role("button", name="Save mine instead").click()
    expect_saved(loser)
    assert cells(tv, "labels")["summary"][0] == lost


def test_a_stale_tab_neither_replaces_an_equal_verdict_nor_withdraws_a_newer_one(tv, bob, build, site, page):
    build(6)
    for key in (0, 1):
        tv.correct("labels", key, "summary", "same")
    page.goto(f"{site.url}tables/labels?row=0&column=summary")
    bob.correct("labels", 0, "summary", "same", reason="I checked")
    bob.correct("labels", 1, "summary", "his")
    page.keyboard.type("emine\n")
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator(".problem")).to_contain_text(["bob changed it to 'same'", "bob changed it to 'his'"])
    expect(page.locator(CHOSEN)).to_have_text("his")
    assert [each[2:4] for each in verdicts(tv)] == [("same", "I checked"), ("his", "")]
    page.get_by_role("link", name="Go to it").first.click()
    expect(page.locator(VALUE)).to_have_value("mine")


def test_a_typo_and_a_blank_on_a_failed_cell_are_not_saved_unasked(tv, build, site, page):
    build(8, broken=[1])
    page.goto(site.url + GENRE.format(0))
    page.keyboard.type("enonfictoin\ne\n")
    expect(page.locator("#toast")).to_contain_text("A failed cell has no value")
    page.keyboard.type(" \n")
    expect(page.locator(".problem")).to_contain_text(['Did you mean "nonfiction"?', "is blank"])
    expect(page.locator("td.unsaved")).to_have_count(2)
    assert verdicts(tv) == []
    page.get_by_role("button", name="Discard").nth(1).click()
    page.get_by_role("button", name="Save anyway").click()
    expect_saved(page)
    assert verdicts(tv) == [(0, "genre", "nonfictoin", "", False)]


def test_number_keys_keep_their_meaning_as_values_come_and_go(tv, build, site, page):
    build(6, start=1)
    page.goto(site.url + GENRE.format(0))
    page.keyboard.type("eessay\n")
    expect_saved(page)
    page.reload()
    expect(page.locator("[data-choice]")).to_have_text(["1 fiction", "2 nonfiction", "3 essay"])


def test_what_is_typed_survives_a_click_and_the_last_of_null_and_a_value_counts(
    tv, build, site, served, page
):
    build(6)
    page.goto(f"{site.url}tables/labels?row=0&column=summary")
    expect(page.locator("#explanation")).to_contain_text("text 0")
    page.keyboard.type("ehalf a thought")
    with served.holding("explain"):
        cell(page, 3, 2).click()
        expect(page.locator("#explanation")).to_have_text("Loading…")
        expect(page.locator(VALUE)).to_have_value("about text 3")
    page.get_by_label("Set to null").check()
    page.locator(VALUE).press_sequentially("typed after")
    expect(page.get_by_label("Set to null")).not_to_be_checked()
    page.keyboard.type("\netyped before")
    page.get_by_label("Set to null").check()
    page.get_by_role("button", name="Correct and go on").click()
    page.locator("td.draft").click()
    expect(page.locator(VALUE)).to_have_value("half a thought")
    page.get_by_role("button", name="Correct and go on").click()
    expect_saved(page)
    assert [each[::2][:2] for each in verdicts(tv)] == [(3, "typed after"), (4, None), (0, "half a thought")]


def test_verdicts_outlive_a_move_to_another_page_and_are_saved_once(tv, build, site, served, page):
    build(6)
    page.goto(site.url + GENRE.format(0))
    with served.holding():
        page.keyboard.type("2\nk1\n2\n")
        page.get_by_role("link", name="History").click()
        expect(page.locator("h1")).to_have_text("History")
        expect(page.locator("#saving")).to_have_text("Saving 3…")
    expect_saved(page)
    assert tv.sql("SELECT key, value FROM _corrections").to_numpy().tolist() == [
        ["0", "nonfiction"],
        ["0", "fiction"],
        ["1", "nonfiction"],
    ]


def test_verdicts_wait_for_a_server_that_does_not_answer(tv, build, site, page):
    build(6)
    page.goto(site.url + GENRE.format(0))
    page.evaluate("() => { window.setTimeout = (retry) => (window.retry = retry) }")
    page.route("**/correct?*", lambda route: route.abort())
    page.keyboard.type("2\n2\n")
    expect(page.locator(".problem")).to_contain_text("Your verdicts are kept")
    page.unroute("**/correct?*")
    page.evaluate("retry()")
    expect_saved(page)
    assert [each[0] for each in verdicts(tv)] == [0, 1]


@pytest.mark.skipif(not os.environ.get("TABLEVAULT_SOAK"), reason="set TABLEVAULT_SOAK=1; it takes 7 minutes")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("view", ["grid", "review"])
def test_200_verdicts_at_ten_keys_a_second_with_two_seconds_a_save(tv, build, site, served, page, view):
    build(220, start=110)
    keys = ["2" if number % 3 else "1" for number in range(200)]
    with served.slowed(lambda: time.sleep(2)):
        if view == "grid":
            page.goto(site.url + GENRE.format(0))
        else:
            page.goto(f"{site.url}tables/labels/review?queue=unchecked")
            expect(page.locator("#source")).to_contain_text("text 0")
        start = time.monotonic()
        for number, key in enumerate("".join(f"{each}\n" for each in keys) if view == "grid" else keys):
            time.sleep(max(0, start + number / 10 - time.monotonic()))
            page.keyboard.type(key)
        expect(page.locator("#saving")).to_contain_text("Saving")
        expect_saved(page, timeout=1_000_000)
    labels = {"1": "fiction", "2": "nonfiction"}
    assert [each[:3] for each in verdicts(tv)] == [
        (row, "genre", labels[key]) for row, key in enumerate(keys)
    ]
