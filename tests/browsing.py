"""What the tests of the review page in a browser share."""

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect

CHOSEN = "#grid td[aria-selected]"
VALUE = "#editor [name=value]"


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def set_clock(page, seconds):
    """Stop the clock by which the page tells how long keys have waited."""
    page.evaluate(f"() => {{ Date.now = () => {seconds * 1000} }}")


def expect_saved(page, **options):
    expect(page.locator("#saving")).to_have_text("All saved", **options)


def cell(page, row, place):
    """A cell of the grid, by its row's position and its place among the columns."""
    return page.locator(f'#grid tr[data-row="{row}"] td').nth(place)


def verdicts(tv):
    """Those that stand in `labels`, oldest first, as (key, column, value, reason, is a confirmation)."""
    frame = tv.sql(
        'SELECT key::INT, "column", value, reason, confirmed FROM _corrections '
        "WHERE ended IS NULL AND \"table\" = 'labels'"
    )
    return [tuple(each) for each in frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]


def paste(page, text):
    """Press Ctrl+V with this text on the clipboard."""
    page.evaluate(
        """(text) => addEventListener("copy", (event) => {
            event.clipboardData.setData("text/plain", text);
            event.preventDefault();
        }, { once: true }) || document.execCommand("copy")""",
        text,
    )
    press(page, "ControlOrMeta+v")
