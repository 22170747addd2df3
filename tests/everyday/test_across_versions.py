import pytest
from model_server import ModelServer
from support import column, execute, module, write_docs

from tablevault import ArgumentError, TableVaultError, TableVaultWarning, call, llm

TEXT = "<<docs.text[self.key]>>"


def length(text):
    return len(text)


@pytest.fixture
def build(tv):
    write_docs(tv, 2)
    with ModelServer() as server:

        def build(question, **options):
            genre = llm(
                question + TEXT, model="openai/gpt-4o-mini", choices=["fiction", "fact"], base_url=server.url
            )
            tv.build("labels", rows="docs", columns={"genre": genre, "n": call(length, text=TEXT)}, **options)

        yield build


def test_a_function_that_two_versions_share_is_no_change(tv, build):
    build("One? ")
    build("Two? ", version="other")
    attrs = tv.diff("labels", "base", "other").attrs
    assert (list(attrs["builders"]), attrs["code"]) == (["genre"], {})


def test_a_plan_gives_the_part_of_the_cost_that_it_knows(tv, build):
    build("One? ", execute=False)
    plan = tv.plan("labels")
    assert plan.cost is None and "about $0.0" in str(plan).splitlines()[0]


def test_a_correction_outside_the_choices_warns_and_its_lapse_shows_in_status(tv, build):
    build("One? ")
    with pytest.raises(ArgumentError, match='Did you mean "fiction"'):
        tv.correct("labels", 0, "genre", "fictoin")
    with pytest.warns(TableVaultWarning, match='Did you mean "fiction"'):
        tv.correct("labels", 0, "genre", "fictoin", strict=False)
    write_docs(tv, {0: "new", 1: "text 1"})
    tv.refresh()
    assert "1 correction lapsed" in tv.status().set_index("table")["reason"]["labels"]


def test_a_plan_names_stale_sources_and_missing_files(tv):
    write_docs(tv, 2)
    module(tv, "def f(text):\n    return text")
    execute(tv, "middle", v=column("v", "f"))
    execute(tv, "out", v=column("v", "f", {"text": "<<middle.v[self.key]>>"}))
    write_docs(tv, {0: "new", 1: "text 1"})
    assert tv.plan("out").stale_sources == ("middle",)
    for path in (tv.path / "metadata/calls").iterdir():
        path.unlink()
    with pytest.raises(TableVaultError, match="verify"):
        tv.plan("middle")


def test_deleting_an_older_instance_repeats_no_side_effect(tv, calls):
    tv.create_table("out", has_side_effects=True)
    module(tv, "def f(text):\n    return note(text)")
    for text in "bcd":
        write_docs(tv, {1: "a", 2: text})
        execute(tv, "out", v=column("v", "f"))
    tv.delete_instance("out", tv.get_table_instances("out")[1])
    tv.execute_instance("out")
    assert calls.take() == ["a", "b", "c", "d"]


def test_an_export_inside_a_function_is_a_recorded_read(tv, tmp_path):
    module(
        tv,
        "import tablevault as t\ndef f(to): return [t.current_vault().export('terms', to)[0].read_text()]",
    )
    write_docs(tv, 1)
    for term in ("old", "new"):
        write_docs(tv, {1: term}, "terms")
        assert term in execute(tv, "out", v=column("v", "f", {"to": str(tmp_path / "terms.csv")}))["v"][0]
