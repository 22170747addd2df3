import pytest
from support import cells, column, execute, module, write, write_docs

from tablevault import ProcessError, current_vault


def terms(tv, word, other="x"):
    write(tv, "terms", {"id": [1], "word": [word], "other": [other]}, "id")


def reader(tv, expression, **options):
    write_docs(tv, {1: "a", 2: "b"})
    module(
        tv,
        f"""
        from tablevault import NotFoundError, TableVault, current_vault

        def read(text, path, author):
            note(text)
            try:
                return text + str({expression})
            except NotFoundError:
                return "none"
        """,
    )
    arguments = {"text": "<<docs.text[self.key]>>", "path": str(tv.path), "author": "~id~"}
    return execute(tv, "out", options, value=column("value", "read", arguments))["value"]


def is_stale(tv):
    return tv.status().set_index("table").stale["out"]


@pytest.mark.parametrize(
    "expression",
    [
        "current_vault().get_dataframe('terms', columns=['word']).word[0]",
        "current_vault().get_arrow('terms', columns='word', rows=slice(0, 1))['word'][0]",
        "next(current_vault().iter_batches('terms', columns='word'))['word'][0]",
        "current_vault().resolve('<<terms.word[id::1]>>')",
        "current_vault().sql('select word from terms').word[0]",
        "TableVault(path, author=author).get_dataframe('terms', columns=('word',)).word[0]",
    ],
)
def test_a_read_is_lineage_and_is_checked_before_reuse(tv, calls, expression):
    terms(tv, "1")
    assert reader(tv, expression) == ["a1", "b1"]
    calls.take()
    tv.execute_instance("out")
    assert calls.take() == []
    lineage = tv.get_descriptions("out", tv.get_table_instances("out")[-1])["lineage"]
    assert [edge["table"] for edge in lineage if edge["field"] == "current_vault()"] == ["terms"]
    assert not is_stale(tv)

    terms(tv, "2")
    assert is_stale(tv)
    tv.refresh()
    assert cells(tv, "out")["value"] == ["a2", "b2"]
    assert calls.take() == ["a", "b"]

    terms(tv, "1", other="changed")
    tv.refresh()
    assert cells(tv, "out")["value"] == ["a1", "b1"]
    assert calls.take() == []


def test_a_column_that_was_not_read_makes_nothing_stale(tv, calls):
    terms(tv, "1")
    reader(tv, "current_vault().get_dataframe('terms', columns=['word']).word[0]")
    terms(tv, "1", other="changed")
    assert not is_stale(tv)


def test_a_read_that_raised_is_checked_too(tv, calls):
    assert reader(tv, "current_vault().get_dataframe('terms').word[0]") == ["none", "none"]
    terms(tv, "1")
    tv.execute_instance("out")
    assert cells(tv, "out")["value"] == ["a1", "b1"]


def test_a_metadata_query_is_recorded(tv, calls):
    query = "current_vault().sql('select count(*) as n from _tables').n[0]"
    assert reader(tv, query) == ["a2", "b2"]
    calls.take()
    tv.execute_instance("out")
    assert calls.take() == []
    tv.create_table("another")
    tv.execute_instance("out")
    assert cells(tv, "out")["value"] == ["a3", "b3"]


def test_a_read_in_a_worker_process_is_recorded(tv, calls):
    terms(tv, "1")
    reader(tv, "current_vault().resolve('<<terms.word[id::1]>>')", executor="processes")
    terms(tv, "2")
    assert is_stale(tv)
    tv.refresh()
    assert cells(tv, "out")["value"] == ["a2", "b2"]


def test_a_read_in_an_async_function_counts_for_its_own_row(tv, calls):
    write_docs(tv, {1: "a", 2: "b"})
    write(tv, "terms", {"name": ["a", "b"], "word": ["1", "2"]}, "name")
    module(
        tv,
        """
        import asyncio
        from tablevault import current_vault

        async def read(text):
            await asyncio.sleep(0)
            return current_vault().resolve(f"<<terms.word[name::{note(text)}]>>")
        """,
    )
    execute(tv, "out", value=column("value", "read", nthreads=2))
    calls.take()
    write(tv, "terms", {"name": ["a", "b"], "word": ["1", "3"]}, "name")
    tv.refresh()
    assert cells(tv, "out")["value"] == ["1", "3"]
    assert calls.take() == ["b"]


def test_there_is_no_current_vault_outside_a_function():
    with pytest.raises(ProcessError, match="only inside a function"):
        current_vault()
