"""The review view, and deciding between two versions."""

import pytest
from browsing import expect, expect_saved, press, set_clock, verdicts
from cascade.labelling import Labelling
from model_server import ModelServer
from support import cells, write_docs

from tablevault import TableVault

KEY = "#answer [data-key]"


def test_rows_are_judged_by_one_key_each_with_no_wait_on_the_server(tv, build, site, served, page):
    build({number: f"text {number} " + "and so on\n" * 300 for number in range(8)})
    page.goto(f"{site.url}tables/labels/review?queue=unchecked")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "8")
    source = page.locator("#source")
    assert source.bounding_box()["height"] > 500
    with served.holding("correct", "confirm", "explain"):
        press(page, "j", "j", "k")
        expect(source).to_have_js_property("scrollTop", 80)
        press(page, "Space")
        assert source.evaluate("box => box.scrollTop") > 400
        page.keyboard.type("\n2s1u")
        expect(page.locator(KEY)).to_have_text("3")
        page.keyboard.type("2epoetry\nra speech")
        press(page, "Escape", "1")
        expect(page.locator(KEY)).to_have_text("6")
        expect(source).to_contain_text("text 6")
        expect(source).to_have_js_property("scrollTop", 0)
    expect_saved(page)
    assert verdicts(tv) == [
        (0, "genre", "fiction", "", True),
        (1, "genre", "nonfiction", "", False),
        (3, "genre", "nonfiction", "", False),
        (4, "genre", "poetry", "", False),
        (5, "genre", "fiction", "a speech", False),
    ]
    page.keyboard.type("ss")
    expect(page.locator("#end")).to_contain_text("3 rows have no verdict yet")


def test_undo_brings_back_what_a_saved_verdict_replaced_but_not_over_another_author(
    tv, bob, build, site, page
):
    build(6)
    page.goto(f"{site.url}tables/labels/review?queue=unchecked")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "6")
    press(page, "Enter", "2", "ArrowLeft", "1")
    expect_saved(page)
    for left in (["nonfiction"], []):
        press(page, "u")
        expect(page.locator(KEY)).to_have_text("1")
        expect_saved(page)
        assert [each[2] for each in verdicts(tv) if each[0] == 1] == left
    bob.correct("labels", 0, "genre", "nonfiction")
    press(page, "u")
    expect(page.locator(".problem")).to_contain_text("bob changed it to 'nonfiction'")
    assert verdicts(tv) == [(0, "genre", "nonfiction", "", False)]


def test_keys_typed_while_rows_were_long_in_coming_are_dropped(tv, build, site, served, page):
    build(6)
    with served.holding("explain"):
        page.goto(f"{site.url}tables/labels/review?queue=unchecked")
        set_clock(page, 0)
        press(page, "Enter", "Enter")
        set_clock(page, 60)
    expect(page.locator("#toast")).to_contain_text("were ignored")
    expect(page.locator(KEY)).to_have_text("0")
    expect(page.locator("#saving")).to_be_empty()


def test_the_sample_gives_a_running_accuracy_that_a_skip_holds_back(tv, build, site, page):
    build(12, start=6)
    order = tv.preview("labels", sample=5)
    page.goto(f"{site.url}tables/labels/review")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "12")
    press(page, "Enter", "Enter", "2" if order["genre"][2] == "fiction" else "1", "s", "Enter")
    expect_saved(page)
    assert [each[0] for each in verdicts(tv)] == order["id"][[0, 1, 2, 4]].tolist()
    low, high = tv.score("labels", sample=5).interval
    expect(page.locator("#accuracy")).to_have_text(f"67% right 2 of 3 · 95% interval {low:.0%} to {high:.0%}")
    share = tv.score("labels", sample=5).shares["fiction"]["share"]
    expect(page.locator("#shares")).to_contain_text(f"fiction {share:.0%} (")
    page.get_by_role("link", name="Go to that row").click()
    expect(page.locator(KEY)).to_have_text(str(order["id"][3]))


def test_failed_and_lapsed_cells_have_their_queues(tv, build, site, page):
    build(6, broken=[2])
    tv.correct("labels", 3, "genre", "nonfiction")
    tv.correct("docs", 3, "text", "text 3 anew")
    tv.refresh()
    page.goto(f"{site.url}tables/labels/review?queue=failed")
    expect(page.locator(".queues a")).to_have_text(["Random sample", "Unchecked 6", "Failed 1", "Lapsed 1"])
    expect(page.locator("#answer")).to_contain_text("no answer")
    press(page, "1")
    expect(page.locator(".queues")).to_contain_text("Failed 0")
    page.get_by_role("link", name="Lapsed").click()
    expect(page.locator("#answer")).to_contain_text("no longer applies")
    expect(page.locator("#source")).to_contain_text("text 3 anew")
    press(page, "Enter")
    expect_saved(page)
    assert [each[::2] for each in verdicts(tv)] == [(2, "fiction", False), (3, "fiction", True)]


def test_a_conflict_between_vaults_is_shown_and_settled_in_its_queue(tv, build, site, page, tmp_path):
    build(4)
    tv.push(remote := tmp_path / "remote")
    other = TableVault(tmp_path / "other", "bob")
    other.pull(remote)
    other.correct("labels", 1, "genre", "poetry", reason="it rhymes")
    other.push()
    tv.correct("labels", 1, "genre", "drama")
    tv.pull()
    page.goto(site.url)
    expect(page.locator("tr", has_text="labels").locator(".wide .badge")).to_contain_text(
        ["conflict", "not pushed"]
    )
    page.goto(f"{site.url}tables/labels/review?column=genre")
    page.get_by_role("link", name="Conflict 1").click()
    expect(page.locator("#answer")).to_contain_text("In conflict: alice chose “drama”")
    press(page, "Enter")
    expect_saved(page)
    expect(page.locator(".queues")).to_contain_text("Conflict 0")
    assert (tv.get_dataframe("labels")["genre"][1], tv.status()["conflicts"].sum()) == ("poetry", 0)


def test_predicted_cells_are_set_apart_and_have_a_queue(tv, site, page):
    pytest.importorskip("sklearn")
    with ModelServer() as server:
        (job := Labelling(tv, server)).ingest(range(200))
        job.build(0.8)
    predicted = sorted(job.marked())
    page.goto(f"{site.url}tables/out?row={predicted[0]}&column=colour")
    expect(page.locator("#grid td.predicted").first).to_be_visible()
    expect(page.locator(".notice.predicted")).to_contain_text("in the model's place")
    expect(page.locator("dd", has_text="disagreed")).to_be_visible()
    page.goto(f"{site.url}tables/out/review?column=colour")
    page.get_by_role("link", name=f"Predicted {len(predicted)}").click()
    expect(page.locator("#answer")).to_contain_text("Predicted by a classifier")
    press(page, "Enter")
    expect_saved(page)
    expect(page.locator(".queues")).to_contain_text(f"Predicted {len(predicted) - 1}")
    assert list(job.marked("confirmed")) == predicted[:1]
    press(page, "u")
    expect(page.locator(".queues")).to_contain_text(f"Predicted {len(predicted)}")
    expect_saved(page)
    assert sorted(job.marked()) == predicted


def test_two_versions_are_judged_on_their_own_answers_and_the_winner_is_promoted(tv, build, site, page):
    build(10, start=2, version="short")
    build(start=8, version="long")
    tv.promote("labels", "long")
    tv.correct("labels", 2, "genre", "nonfiction")  # it hides that "long" is wrong there
    page.goto(f"{site.url}tables/labels/compare")
    expect(page.locator(".answer.new .text")).to_have_text(["fiction"] * 6)
    expect(page.locator(".evidence .text")).to_have_text([f"text {number}" for number in range(2, 8)])
    expect(page.locator(".answer.right")).to_have_count(1)
    expect(page.locator("[data-cost]")).to_have_text(["$5.00", "$2.50"])
    expect(page.locator("[data-behind]")).to_have_text(["$5.00", "$5.00"])
    page.get_by_role("button", name="long is right").last.click()
    expect(page.locator("#paired")).to_contain_text("only long is right on 1, and only short on 1")
    for button in page.get_by_role("button", name="short is right").all()[1:]:
        button.click()
    expect(page.locator("#paired")).to_contain_text(
        "only short on 6, of 6 rows where they differ. p = 0.031. short is better"
    )
    expect_saved(page)
    page.get_by_role("button", name="Promote short").click()
    expect(page.locator("#old .badge")).to_have_text("current")
    assert tv.status().set_index("table")["current"]["labels"] == "short"
    assert cells(tv, "labels")["genre"][2:] == ["nonfiction"] * 8


def test_a_comparison_shows_a_late_edit_and_tells_failed_from_null_and_unasked(tv, build, site, page):
    build(3, broken=[0])
    tv.correct("labels", 2, "genre", "essay")
    build(broken=[1])
    page.goto(f"{site.url}tables/labels/compare")
    expect(page.locator(".answer.old .text")).to_contain_text(
        ["failed: ValueError: no answer", "fiction", "fiction"]
    )
    expect(page.locator(".answer.new .text")).to_contain_text(["fiction", "failed: ValueError", "not asked"])
    expect(page.locator(".answer:has(.failed) button, .answer.right")).to_have_count(0)
    expect(page.locator("#paired")).to_contain_text("Left out: 1 row")

    for word in ("king", "queen"):
        write_docs(tv, {0: f"{'Once upon a time. ' * 200}The {word} slept. {'So it goes. ' * 100}"}, "tales")
    page.goto(f"{site.url}tables/tales/compare")
    expect(page.locator("mark")).to_have_text(["king", "queen"])
    expect(page.locator(".answer.new .text")).to_contain_text("The queen slept.")
    assert len(page.locator(".answer.new .text").inner_text()) < 300
