"""What only worker processes do."""

import pytest
from support import cells, column, execute, write_docs

from tablevault import ExecutionError

PROCESSES = {"executor": "processes"}


def test_workers_see_the_drivers_path_and_the_vault(tv, work, tmp_path, monkeypatch):
    (tmp_path / "nearby_library.py").write_text("SUFFIX = '!'\n")
    monkeypatch.syspath_prepend(tmp_path)
    write_docs(tv, 2)
    write_docs(tv, {0: "old"}, "settings")
    work.define("""
        import nearby_library
        from tablevault import current_vault

        def look(text):
            vault = current_vault()
            vault.create_table("child", exist_ok=True)
            return vault.get_dataframe("settings")["text"][0] + nearby_library.SUFFIX
    """)
    assert execute(tv, "out", PROCESSES, seen=column("seen", "look", nthreads=1))["seen"] == ["old!"] * 2
    assert "child" in tv.get_tables()
    write_docs(tv, {0: "new"}, "settings")
    tv.refresh(executor="processes")
    assert cells(tv, "out")["seen"] == ["new!"] * 2


def test_a_crash_uses_a_retry_and_then_says_how_the_worker_ended(tv, work):
    write_docs(tv, 1)
    work.define("""
        def crash(text):
            note(text)
            os._exit(3)
    """)
    with pytest.raises(ExecutionError, match="row 0: its worker process ended with exit code 3"):
        execute(tv, "out", PROCESSES, copy=column("copy", "crash", retries=1))
    assert work.take() == ["text 0", "text 0"]
