import threading

import pytest
import support
from support import cells, column, draft, module, wait_until, write, write_docs

from tablevault import TableVault
from tablevault.web.pdf_page import encode_png

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect

CHOSEN = "#grid td[aria-selected]"
PDF = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R 4 0 R]/Count 2>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 100 200]>> endobj
4 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]>> endobj
trailer <</Root 1 0 R>>"""


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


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
    expect(page.locator("#panel")).to_contain_text("Open the latest")


def test_labels_are_corrected_by_keyboard_alone(tv, label, site, page):
    label()
    page.goto(f"{site.url}tables/labels?is.genre=fiction")
    press(page, "j", "l", "j", "Enter", "e")
    expect(page.locator("#panel [name=value]")).to_be_focused()
    expect(page.locator("[data-choice]")).to_have_text(["1 fiction", "2 nonfiction"])
    page.keyboard.type("nonfiction")
    page.locator("#panel [name=reason]").fill("a report")
    press(page, "Enter")
    expect(page.locator("#panel header")).to_contain_text("name: c")
    press(page, "Escape", "2", "Enter")
    expect(page.locator("#count")).to_contain_text("of 1 row")
    assert cells(tv, "labels")["genre"] == ["fiction", "nonfiction", "nonfiction", None]
    assert tv.sql("SELECT author, reason FROM _corrections").values.tolist() == [["alice", "a report"]] * 2

    page.goto(f"{site.url}tables/labels?show=corrected")
    page.locator("td.corrected").first.click()
    expect(page.locator("#panel .notice.good")).to_contain_text("a report")
    page.get_by_role("button", name="Withdraw").click()
    expect(page.locator("td.corrected")).to_have_count(1)
    assert cells(tv, "labels")["genre"][1] == "fiction"


def test_the_grid_is_searched_filtered_sorted_and_paged(tv, site, page):
    write_docs(tv, 120)
    page.goto(f"{site.url}tables/docs?row=49&column=text")
    press(page, "e")
    expect(page.locator("#panel [name=value]")).to_be_focused()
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


def test_a_value_outside_the_choices_is_asked_about(tv, label, site, page):
    label()
    page.goto(f"{site.url}tables/labels?row=0&column=genre")
    page.locator("#panel [name=value]").fill("poetry")
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("choices")
    assert cells(tv, "labels")["genre"][0] == "fiction"
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#panel [name=value]").press("Enter")
    expect(page.locator("td.corrected")).to_have_count(1)
    assert cells(tv, "labels")["genre"][0] == "poetry"


def test_a_conflicting_correction_says_so_and_keeps_what_was_typed(tv, site, page):
    write_docs(tv, 2)
    page.goto(f"{site.url}tables/docs?row=0&column=text")
    page.locator("#panel [name=value]").fill("mine")
    TableVault(tv.path, "bob").correct("docs", 0, "text", "his")
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("has a newer instance")
    expect(page.locator("#panel [name=value]")).to_have_value("mine")
    assert cells(tv, "docs")["text"][0] == "his"


def test_two_prompts_are_compared_and_found_in_the_history(tv, label, site, page):
    costs = [tv.get_process(label(question)).cost for question in ("Fiction?", "Think carefully. Fiction?")]
    TableVault(tv.path, "bob").correct("labels", "a", "genre", "fiction")
    page.goto(f"{site.url}tables/labels")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".patch .added")).to_contain_text("Think carefully.")
    expect(page.locator(".changes .old")).to_have_text(["fiction"] * 2)
    expect(page.locator(".changes .new")).to_have_text(["nonfiction"] * 2)
    expect(page.locator("[data-cost]")).to_have_text([f"${cost:.4f}" for cost in costs])
    page.locator(".changes .new").last.click()
    expect(page.locator("#panel header")).to_contain_text("name: c")

    page.get_by_role("link", name="History").click()
    page.get_by_label("Author").select_option("bob")
    expect(page.locator("#log tbody tr")).to_have_count(1)
    expect(page.locator("#log tbody")).to_contain_text("correct")
    page.goto(f"{site.url}history?table=labels&status=succeeded&author=alice")
    expect(page.locator("#log tbody tr")).to_have_count(2)


@pytest.fixture
def gate(tv, monkeypatch):
    """A draft of `slow`, each of whose calls waits for one release."""
    gate = threading.Semaphore(0)
    monkeypatch.setattr(support, "gate", gate, raising=False)
    write_docs(tv, 5000)
    module(tv, "import support\ndef wait(text):\n    return support.gate.acquire(timeout=60)")
    draft(tv, "slow", waited=column("waited", "wait", nthreads=1))
    yield gate
    gate.release(5000)


def let_halt(tv, process_id, gate):
    """An execution notices a request after a moment, so it may have begun another call by then."""
    wait_until(lambda: gate.release() or tv.get_process(process_id).status != "running")


def test_an_operation_is_watched_paused_resumed_and_stopped(tv, site, page, gate):
    page.goto(site.url)
    process_id = tv.execute_instance("slow", background=True)
    expect(page.locator("#operations")).to_contain_text("0 of 5,000 calls")
    gate.release()
    expect(page.locator("#operations")).to_contain_text("1 of 5,000 calls")
    page.get_by_role("button", name="Pause").click()
    let_halt(tv, process_id, gate)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#operations .badge")).to_have_text("running")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Stop").click()
    let_halt(tv, process_id, gate)
    expect(page.locator("#operations")).to_contain_text("Nothing is running")
    assert tv.get_process(process_id).status == "stopped"
    assert site.post(f"operations/{process_id}/resume").status == 409


def test_closing_the_page_pauses_what_it_resumed(tv, site, gate):
    def halt_by(action):
        waiting = threading.Thread(target=action)
        waiting.start()
        let_halt(tv, process_id, gate)
        waiting.join()

    process_id = tv.execute_instance("slow", background=True)
    halt_by(lambda: tv.pause_process(process_id))
    assert site.post(f"operations/{process_id}/resume", max_cost="lots").status == 400
    assert site.post(f"operations/{process_id}/resume", max_cost="$2").status == 200
    halt_by(site.close)
    assert tv.get_process(process_id).status == "paused"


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
    for path in ("", "history", "tables/t/compare", "tables/t?row=0&column=file"):
        page.goto(site.url + path)
        expect(page.locator("body script, [onerror], b")).to_have_count(0)
    expect(page.locator("#panel .preview")).to_have_text(markup)
    press(page, "l")
    expect(page.locator("#panel [name=value]")).to_have_value(markup * 2)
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
