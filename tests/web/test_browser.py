"""Getting about: the grid, its filters, the comparison and the history, in a browser."""

import pytest
from browsing import CHOSEN, VALUE, cell, expect, expect_saved, press
from support import cells, write, write_docs

from tablevault import TableVault
from tablevault.web.pdf_page import encode_png

PDF = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R 4 0 R]/Count 2>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 100 200]>> endobj
4 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]>> endobj
trailer <</Root 1 0 R>>"""


def expect_picture(page, width):
    expect(page.locator("#panel img")).to_have_js_property("naturalWidth", width)


def test_from_the_graph_to_a_cell_its_prompt_and_its_source(tv, label, site, page):
    cost = tv.get_process(label()).cost
    tv.correct("docs", "a", "text", "A fox spoke.")
    page.goto(site.url)
    expect(page.locator("#spend")).to_have_text(f"${cost:.4f}")
    expect(page.locator(".graph .edge")).to_have_text("labels reads docs")
    expect(page.locator("#tables tbody")).to_contain_text('"docs" has changed (text)')
    page.locator(".graph .stale").click()
    page.locator("td.failed").click()
    expect(page.locator("#panel")).to_contain_text("The stand-in refuses this one.")
    press(page, "k", "k", "ArrowUp")
    expect(page.locator("#prompt")).to_have_text("Fiction or not?\nA wolf spoke.")
    expect(page.locator("#reply")).to_contain_text("fiction")
    for fact in ("stand-in", "$0.0", "alice"):
        expect(page.locator("#panel dl")).to_contain_text(fact)
    page.locator(".source a", has_text="text").click()
    expect(page.locator(CHOSEN)).to_have_text("A wolf spoke.")
    expect(page.locator(".tools")).to_contain_text("Open the latest")


def test_labels_are_corrected_by_keyboard_alone(tv, label, site, page):
    label()
    page.goto(f"{site.url}tables/labels?is.genre=fiction")
    press(page, "j", "l", "j", "Enter", "e")
    expect(page.locator(VALUE)).to_be_focused()
    expect(page.locator("[data-choice]")).to_have_text(["1 fiction", "2 nonfiction"])
    page.keyboard.type("nonfiction")
    page.locator("#panel [name=reason]").fill("a report")
    press(page, "Enter")
    expect(page.locator("#panel header")).to_contain_text("name: c")
    press(page, "Escape", "2", "Enter")
    expect_saved(page)
    page.reload()
    expect(page.locator("#count")).to_contain_text("of 1 row")
    assert cells(tv, "labels")["genre"] == ["fiction", "nonfiction", "nonfiction", None]
    assert tv.sql("SELECT author, reason FROM _corrections").values.tolist() == [["alice", "a report"]] * 2

    page.goto(f"{site.url}tables/labels?show=corrected")
    page.locator("td.corrected").first.click()
    expect(page.locator("#panel .notice.corrected")).to_contain_text("a report")
    page.get_by_role("button", name="Withdraw").click()
    expect_saved(page)
    expect(page.locator("td.corrected")).to_have_count(1)
    assert cells(tv, "labels")["genre"][1] == "fiction"


def test_the_grid_is_searched_filtered_sorted_and_paged(tv, site, page):
    write_docs(tv, 120)
    page.goto(f"{site.url}tables/docs?row=49&column=text")
    press(page, "e")
    expect(page.locator(VALUE)).to_be_focused()
    press(page, "x", "Enter")
    expect(page.locator(CHOSEN)).to_have_text("text 50")
    press(page, "k")
    expect(page.locator(CHOSEN)).to_have_text("x")
    press(page, "Escape", "/")
    expect(page.get_by_label("Search")).to_be_focused()
    page.keyboard.type("text 11\n")
    expect(page.locator("#count")).to_contain_text("of 11 rows")
    page.get_by_label("Condition").select_option("is at least")
    page.get_by_label("Value to filter by").fill("118")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#count")).to_contain_text("of 2 rows")
    for _ in range(2):
        page.get_by_title("Sort by id").click()
    expect(page.locator("#grid tbody th")).to_have_text(["119", "118"])
    page.get_by_label("Instance").select_option(index=1)
    expect(page.get_by_text("This is an earlier instance")).to_be_visible()
    expect(page.locator("#grid tbody th")).to_have_text(["119", "118"])


@pytest.mark.filterwarnings("ignore:.*is not among the choices")
def test_a_value_outside_the_choices_is_asked_about(tv, label, site, page):
    label()
    page.goto(f"{site.url}tables/labels?row=0&column=genre")
    page.locator(VALUE).fill("poetry")
    press(page, "Enter")
    expect(page.locator(".problem")).to_contain_text("choices")
    assert cells(tv, "labels")["genre"][0] == "fiction"
    page.get_by_role("button", name="Save anyway").click()
    expect_saved(page)
    expect(page.locator("td.corrected")).to_have_count(1)
    assert cells(tv, "labels")["genre"][0] == "poetry"


def test_back_shows_what_the_pickers_name_and_steps_through_the_pages(tv, site, page):
    write_docs(tv, 120)
    write_docs(tv, 130)
    page.goto(f"{site.url}tables/docs")
    for key, count in (("]", "51–100"), ("]", "101–130")):
        press(page, key)
        expect(page.locator("#count")).to_contain_text(count)
    page.get_by_label("Search").fill("text 11")
    press(page, "Enter")
    expect(page.locator("#count")).to_contain_text("of 11 rows")
    page.get_by_label("Instance").select_option(index=1)
    expect(page.get_by_text("This is an earlier instance")).to_be_visible()
    for count, search in (("of 11", "text 11"), ("101–130", ""), ("51–100", ""), ("1–50", "")):
        page.wait_for_load_state()
        page.evaluate("history.back()")
        expect(page.get_by_text("This is an earlier instance")).to_be_hidden()
        expect(page.locator("#count")).to_contain_text(count)
        expect(page.get_by_label("Search")).to_have_value(search)
        expect(page.get_by_label("Instance")).to_have_value("")


def test_at_800_px_the_chosen_cell_the_error_and_the_details_are_in_view(tv, build, site, page):
    build(40)
    tv.confirm("labels", 0, "genre")
    tv.correct("labels", 1, "genre", "essay", reason="it argues a point")
    page.set_viewport_size({"width": 800, "height": 600})
    page.goto(f"{site.url}tables/labels")
    page.get_by_label("Show a source column").select_option("docs.text")
    expect(cell(page, 0, 1)).to_have_text("text 0")
    looks = "td => [getComputedStyle(td).backgroundColor, getComputedStyle(td, '::before').content]"
    colours, signs = zip(*(cell(page, row, 2).evaluate(looks) for row in range(3)), strict=True)
    assert len(set(colours)) == len(set(signs)) == 3
    cell(page, 30, 2).click()
    page.keyboard.type("enonfictoin\n")
    for part in (".problem", CHOSEN, VALUE):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.95)
    page.get_by_role("link", name="History").click()
    expect(page.locator("#log")).to_contain_text("it argues a point")
    assert page.locator("#log td.details").first.bounding_box()["width"] > 500


def test_read_only_lists_no_key_that_writes(tv, build, open_site, open_tab):
    build(6)
    site = open_site(read_only=True)
    page = open_tab(site.url)
    for path, last in (("?row=0&column=genre", "Search"), ("/review", "Skip")):
        page.goto(f"{site.url}tables/labels{path}")
        expect(page.locator("#source .text, #explanation dl")).to_be_visible()
        press(page, "?")
        expect(page.locator("#keys")).to_contain_text(last)
        assert not {"e", "u", "r", "1"} & set(page.locator("kbd").all_text_contents())
        expect(page.locator("#editor")).to_have_count(0)


def test_two_prompts_are_compared_and_found_in_the_history(tv, label, site, page):
    costs = [tv.get_process(label(question)).cost for question in ("Fiction?", "Think carefully. Fiction?")]
    TableVault(tv.path, "bob").correct("labels", "a", "genre", "fiction")
    page.goto(f"{site.url}tables/labels")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".patch .added")).to_contain_text("Think carefully.")
    expect(page.locator(".changes .old .text")).to_have_text(["fiction"] * 2)
    expect(page.locator(".changes .new .text")).to_have_text(["nonfiction"] * 2)
    expect(page.locator("[data-cost]")).to_have_text([f"${cost:.4f}" for cost in costs])
    page.locator(".changes .new a").last.click()
    expect(page.locator("#panel header")).to_contain_text("name: c")

    page.get_by_role("link", name="History").click()
    page.get_by_label("Author").select_option("bob")
    expect(page.locator("#log tbody tr")).to_have_count(1)
    expect(page.locator("#log tbody")).to_contain_text("correct")
    page.goto(f"{site.url}history?table=labels&status=succeeded&author=alice")
    expect(page.locator("#log tbody tr")).to_have_count(2)


def test_artifacts_are_previewed_and_no_data_runs_as_script(tv, site, page, tmp_path):
    script = "<script>document.title='ran'</script>"
    markup = f"\"'></textarea>{script}<img src=x onerror=\"document.title='ran'\">"
    svg = f"<svg xmlns='http://www.w3.org/2000/svg' width='7' height='7'>{script}</svg>"
    files = {
        "<b>a.html": markup.encode(),
        "b.svg": svg.encode(),
        "c.png": encode_png(3, [bytes(9)]),
        "d.pdf": PDF,
        "e.pdf": b"%PDF-torn",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    data = {"id": [markup, *"bcde"], "file": [str(tmp_path / name) for name in files], markup: [markup] * 5}
    write(TableVault(tv.path, markup), "t", data, "id", dtypes={"file": "artifact_string"})
    tv.correct("t", markup, markup, markup * 2, reason=markup)
    for path in (
        "",
        "history",
        "tables/t/compare?corrections=1",
        "tables/t/review",
        "tables/t?row=0&column=file",
    ):
        page.goto(site.url + path)
        expect(page.locator("#loading:not([hidden])")).to_have_count(0)
        expect(page.locator("body script, [onerror], b")).to_have_count(0)
    expect(page.locator("#panel .preview")).to_have_text(markup)
    press(page, "l")
    expect(page.locator(VALUE)).to_have_value(markup * 2)
    expect(page.locator("body script, [onerror], b")).to_have_count(0)
    press(page, "h", "j")
    expect_picture(page, 7)
    press(page, "j")
    expect_picture(page, 3)
    press(page, "j")
    expect_picture(page, 750)
    page.get_by_role("link", name="Next page").click()
    expect_picture(page, 1500)
    press(page, "j")
    expect(page.locator("#panel")).to_contain_text("damaged or encrypted")
    assert page.title() == "Table t · TableVault"
