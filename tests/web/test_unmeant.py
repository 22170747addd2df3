"""The page never saves a verdict that nobody gave, and loses none that somebody did."""

from contextlib import closing

from browsing import CHOSEN, VALUE, cell, expect, expect_saved, paste, press, set_clock, verdicts
from support import cells, wait_until, write_docs

from tablevault import TableVault

REVIEW = "tables/labels/review?column=genre&queue="
KEY = "#answer [data-key]"
REASON = "#editor [name=reason]"


def test_undo_restores_a_conflict_and_a_colleagues_verdict_even_after_a_reload(
    tv, build, site, page, tmp_path
):
    build(3, broken=[2])
    tv.push(remote := tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(remote)
    other.correct("labels", 1, "genre", "poetry", reason="it rhymes")
    other.push()
    tv.correct("labels", 1, "genre", "drama")
    tv.pull()
    before = tv.explain("labels", 1, "genre").correction
    page.goto(f"{site.url}tables/labels/review?column=summary")
    expect(page.locator("[data-elsewhere]")).to_have_text(["genre: 1 failed", "genre: 1 conflict"])
    page.get_by_role("link", name="genre: 1 conflict").click()
    expect(page.locator(KEY)).to_have_text("1")
    page.keyboard.type("efiction\n")
    expect_saved(page)
    page.goto(f"{site.url}tables/labels?row=1&column=genre")  # where Explain leads
    page.goto(f"{site.url}{REVIEW}conflict")
    expect(page.locator("#end")).to_be_visible()
    press(page, "u")
    expect(page.locator("#answer")).to_contain_text("In conflict: alice chose “drama”")
    expect_saved(page)
    expect(page.locator(".queues")).to_contain_text("Conflict 1")
    after = tv.explain("labels", 1, "genre").correction
    assert (after.value, after.author, after.reason, after.rivals) == (
        "poetry",
        "bob",
        "it rhymes",
        before.rivals,
    )
    history = site.get("history").text
    assert "restored a verdict of bob" in history and "joined the changes that were pulled" in history


def test_double_clicks_escape_and_pasting_save_just_what_was_given(tv, bob, build, site, page):
    build(8)
    page.goto(f"{site.url}{REVIEW}unchecked")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "8")
    page.locator("[data-choice]").last.dblclick()
    page.keyboard.type("eessay")
    page.get_by_role("button", name="Correct and go on").dblclick()
    expect(page.locator(KEY)).to_have_text("2")

    page.keyboard.type("epoem")
    press(page, "Tab", *"why", "Escape", "Enter")
    expect(page.locator(VALUE)).to_have_value("poem")
    press(page, "Enter", *"edropped", "Escape", "Escape", "Enter")
    paste(page, "pasted")
    press(page, "Enter")
    expect_saved(page)

    bob.correct("labels", 5, "genre", "fiction", reason="his")
    press(page, "1")  # an equal verdict is no error
    expect_saved(page)
    assert verdicts(tv) == [
        (0, "genre", "nonfiction", "", False),
        (1, "genre", "essay", "", False),
        (2, "genre", "poem", "why", False),
        (3, "genre", "fiction", "", True),
        (4, "genre", "pasted", "", False),
        (5, "genre", "fiction", "his", False),
    ]


def test_keys_and_pastes_wait_for_a_long_value_and_for_a_page(tv, site, served, page):
    long = "long " * 100
    write_docs(tv, {row: long if row in (0, 1, 50) else f"text {row}" for row in range(101)})
    page.goto(f"{site.url}tables/docs?row=2&column=text")
    set_clock(page, 0)
    with served.holding("explain"):
        press(page, "k", "k", "e", "End", ".", "Enter", "e", "Control+Home", "Delete", "L", "Enter")
    expect(page.locator(CHOSEN)).to_have_text("text 2")
    with served.holding("status"):
        press(page, "]", "e")
        paste(page, "pasted")
        press(page, "Enter")
    expect(page.locator(CHOSEN)).to_have_text("text 51")
    expect_saved(page)
    texts = cells(tv, "docs")["text"]
    assert [texts[row] for row in (0, 1, 50)] == [f"{long}.", f"L{long[1:]}", "pasted"]

    press(page, "]")
    expect(page.locator("#count")).to_contain_text("101–101")
    slow = []
    page.route("**/docs?*page=2*", lambda route: slow.append(route))
    with page.expect_request("**/docs?*page=2*"):
        page.evaluate("history.back()")
    page.evaluate("history.back()")
    expect(page.locator("#count")).to_contain_text("1–50")
    with page.expect_request_finished():
        slow[0].continue_()
    page.unroute("**/docs?*page=2*")
    press(page, "j")
    expect(page.locator("#count")).to_contain_text("1–50")
    assert "page=" not in page.url


def test_a_rows_own_reason_stays_and_the_grid_follows_its_corrections(tv, bob, build, site, page):
    build(6)
    earlier = tv.get_process(bob.correct("labels", 1, "genre", "nonfiction", reason="his")).instance_id
    bob.confirm("labels", 5, "genre")
    page.goto(f"{site.url}tables/labels?instance={earlier}&row=0&column=genre")
    page.keyboard.type("2mine\n2\n")
    expect_saved(page)
    expect(page.get_by_text("This is an earlier instance")).to_be_hidden()
    expect(cell(page, 5, 1)).to_have_class("confirmed")
    assert "instance=" not in page.url
    page.keyboard.type("2\n")
    expect(page.locator("th[data-column=genre] .share")).to_have_text(["nonfiction5", "fiction1"])
    assert [each[::3] for each in verdicts(tv)] == [(1, "his"), (5, ""), (0, "mine"), (2, "mine")]


def test_verdicts_wait_for_a_server_that_is_started_again_on_its_port(tv, build, open_site, open_tab):
    build(3)
    with closing(first := open_site()):
        page = open_tab(f"http://127.0.0.1:{first.port}/")
        page.goto(f"{first.url}{REVIEW}unchecked")
        expect(page.locator("#deck")).to_have_attribute("data-loaded", "3")
    page.evaluate("() => { window.setTimeout = (retry) => (window.retry = retry) }")
    page.keyboard.type("eessay\n\n")
    expect(page.locator(".problem")).to_contain_text(f"tablevault ui --port {first.port} --no-open")
    second = open_site(port=first.port)
    page.evaluate("retry()")
    expect(page.locator(".problem")).to_contain_text(["out of date"])
    page.once("dialog", lambda dialog: dialog.accept())
    page.goto(f"{second.url}history")
    expect_saved(page)
    assert [each[::2] for each in verdicts(tv)] == [(0, "essay", False), (1, "fiction", True)]


def test_a_row_that_is_set_aside_widens_the_estimate_and_does_not_stop_it(tv, build, site, page):
    build(6)
    page.goto(f"{site.url}{REVIEW}sample")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "6")
    press(page, "Enter", "x", "Enter", "Enter")
    expect_saved(page)
    page.reload()
    # Three right of four, with the row set aside wrong, gives the lower end.
    expect(page.locator("#accuracy")).to_contain_text("3 of 3, and 1 set aside · 95% interval 19% to 100%")
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "2")
    page.get_by_role("link", name="Bring back the 1 set aside").click()
    expect(page.locator("#deck")).to_have_attribute("data-loaded", "3")
    assert len(verdicts(tv)) == 3


def test_a_comparison_shows_each_answers_source_and_promotes_with_every_verdict(
    tv, build, site, served, page
):
    build(4, start=1, version="short")
    tv.correct("docs", 0, "text", "text 9")
    build(start=3, version="long")
    tv.promote("labels", "long")
    page.goto(f"{site.url}tables/labels/compare?only=genre")
    changed = page.locator(".change").first
    expect(changed.locator(".answer .evidence .text")).to_have_text(["text 0", "text 9"])
    expect(changed.locator("button")).to_have_text(["long is right"])
    changed.locator("button").click()
    page.get_by_role("button", name="short is right").first.click()
    expect(page.locator("#paired")).to_contain_text("only long is right on 0, and only short on 1")
    page.get_by_role("link", name="Apply corrections").click()
    expect(page.locator(".change .about strong")).to_have_text(["0", "2"])
    page.get_by_role("button", name="Promote short").click()
    expect(page.locator("#toast")).to_contain_text("is stale, so nothing was promoted")
    tv.refresh("labels", "short")
    page.goto(f"{site.url}tables/labels/compare?only=genre&corrections=1")
    expect(page.locator(".change .about strong")).to_have_text(["2"])
    with served.holding():
        page.get_by_role("button", name="long is right").last.click()
        page.get_by_role("button", name="Promote short").click()
    expect(page.locator("#old .badge")).to_have_text("current")
    assert [tv.explain("labels", row, "genre").state for row in (1, 2)] == ["corrected", "confirmed"]
    assert cells(tv, "labels")["genre"] == ["nonfiction", "nonfiction", "fiction", "nonfiction"]

    tv.refresh()
    assert "Old: long" in site.get("tables/labels/compare").text
    page = site.get("tables/docs/compare").text
    assert "No cell differs" not in page and "<mark>9</mark>" in page


def test_a_move_while_the_rows_load_again_leaves_one_cell_chosen(tv, bob, build, site, page):
    build(6)
    earlier = tv.get_process(bob.confirm("labels", 4, "genre")).instance_id
    bob.confirm("labels", 5, "genre")
    page.goto(f"{site.url}tables/labels?instance={earlier}&row=0&column=genre")
    held = []
    page.route(lambda url: "listed=" in url, lambda route: held.append(route))
    with page.expect_request(lambda request: "listed=" in request.url):
        page.keyboard.type("2\n")
    page.keyboard.press("ArrowDown")
    wait_until(lambda: page.evaluate("1") and held)
    held[0].continue_()
    expect(page.get_by_text("This is an earlier instance")).to_be_hidden()
    assert page.locator("#grid tr:has([aria-selected])").evaluate_all(
        "all => all.map(e => e.dataset.row)"
    ) == ["2"]
