import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest

import tablevault
from tablevault.builders.registry import builder_schema
from tablevault.cli.main import root_parser
from tablevault.demo.story import SAMPLES
from tablevault.formats import yaml_file

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples/README.md"]
RELEASED = ROOT / "tests/frozen/0.3.0"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def having(language, *others):
    """The pages with blocks in a language: today's, and the last release's whose examples have changed."""

    def examples(page):
        return [blocks(page, each) for each in (language, *others)]

    today = [examples(page) for page in PAGES]
    changed = [page for page in sorted(RELEASED.rglob("*.md")) if examples(page) not in today]
    pages = [page for page in (*PAGES, *changed) if blocks(page, language)]
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in pages]


# The README needs a real model, so test_real_model.py runs it.
@pytest.mark.parametrize("page", [page for page in having("python", "sh") if page.id != "README.md"])
def test_the_code_on_each_page_runs(page, run, tmp_path):
    (tmp_path / "page.py").write_text(code := "\n".join(blocks(page, "python")))
    if '"stories/"' in code and "mkdir" not in code:
        shutil.copytree(SAMPLES, tmp_path / "stories")
    run("page.py")
    commands = [line for block in blocks(page, "sh") for line in block.splitlines()]
    for line in (line for line in commands if line.startswith("tablevault --vault vault ")):
        run("-m", *shlex.split(line, comments=True))
    vaults = [path.parent for path in tmp_path.glob("*/metadata")]
    assert vaults and all(tablevault.TableVault(path, "bob").verify() == [] for path in vaults)


@pytest.mark.parametrize(
    "page", [page for page in having("yaml") if "\nbuilder_type:" in page.values[0].read_text("utf-8")]
)
def test_the_builders_on_each_page_are_valid(page):
    for text in blocks(page, "yaml"):
        if re.search("^builder_type:", text, re.M):
            jsonschema.validate(yaml_file.parse("example", page.name, text).fields, builder_schema())


def test_each_command_line_is_accepted():
    """Most of them name files or buckets that only the reader has, so they are parsed and not run."""
    pages = [*PAGES, *RELEASED.rglob("*.md")]
    text = "".join(block for page in pages for block in blocks(page, "(?:sh|console)"))
    lines = set(re.findall(r"^(?:\$ |nohup |\w+=\$\()?tablevault (.*?)(?: &|\))?$", text, re.M))
    assert len(lines) > 20
    root = root_parser()
    context = root.make_context("tablevault", ["status"])
    for line in sorted(lines):
        _, (name, *words), _ = root.make_parser(context).parse_args(shlex.split(line, comments=True))
        assert root.get_command(context, name).make_context(name, words).args == [], line


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:-1] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []


def test_the_api_page_names_every_public_name_and_argument():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in tablevault.__all__ if f"`{name}" not in page] == []
    for name, method in inspect.getmembers(tablevault.TableVault, inspect.isfunction):
        if not name.startswith("_"):
            shown = re.search(rf"`{name}\((.*?)\)`", page)
            assert shown, name
            named = set(inspect.signature(method).parameters) - {"self", "process_id"}
            assert named <= set(re.findall(r"\w+", shown[1])), name


def test_the_api_page_has_todays_signatures():
    with_signatures = runpy.run_path(str(ROOT / "scripts/api_page.py"))["with_signatures"]
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert with_signatures("`resolve(old)`") == "`resolve(reference)`"
    assert with_signatures(page) == page, "run: python scripts/api_page.py"
