"""A read-only folder, a full disk (more of that is among the crashes), and no hard links."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guarantees.disks import holding
from guarantees.faults import refuse_links
from guarantees.running import LOUD, TEXTS, flag, prepare, start
from guarantees.writes import CODE, PAGE
from support import UNDER_WINE, cells, column, execute, module, write_docs

from tablevault import StorageError

# It imports nothing from the tests, whose folder the reader below may not be allowed to enter.
SAVE = """
from pathlib import Path

def save(text, folder):
    Path(folder, "page.txt").write_text(text.upper())
    return "page.txt"
"""

READER = """
import os, sys
from tablevault import StorageError, TableVault

def read(path):
    tv = TableVault(path, "reader")
    page = tv.get_dataframe("out")["page"][0]
    return tv, [
        open(page).read(), tv.get_tables(), tv.resolve("<<docs.text[id::1]>>"), tv.get_builders("out"),
        tv.status().to_dict(), tv.get_code_modules(), tv.verify(), tv.gc(dry_run=True),
        tv.get_active_processes(), tv.get_descriptions("out"),
    ]

expected = read(sys.argv[1])[1]  # which also imports all that is needed while that is still allowed
if os.geteuid() == 0:  # root may write anywhere
    os.setuid(65534)
tv, found = read(sys.argv[2])
assert found == expected, found
for write in (lambda: tv.create_table("new"), lambda: tv.execute_instance("out"), tv.gc, tv.rebuild_catalog):
    try:
        write()
    except StorageError:
        print("refused")
"""


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")
def test_a_read_only_vault_reads_and_refuses_writes(tv):
    write_docs(tv, {1: "one"})
    module(tv, SAVE)
    execute(tv, "out", page=PAGE)
    with tempfile.TemporaryDirectory() as folder:  # other users cannot enter pytest's own
        copy = shutil.copytree(tv.path, Path(folder, "vault"))
        for path in [Path(folder), copy, *copy.rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        done = subprocess.run([sys.executable, "-c", READER, tv.path, copy], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 4, done.stderr


def test_nobody_waits_on_a_run_that_a_full_disk_ended(tv, calls, monkeypatch):
    prepare(tv)
    process_id = start(tv, calls)

    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", refuse)
        flag("gate").touch()
        assert tv.wait_process(process_id, timeout=60).status == "interrupted"
        with pytest.raises(StorageError, match="No space"):
            tv.stop_process(process_id)
    tv.resume_process(process_id)
    assert (cells(tv, "out")["loud"], calls.all(), tv.verify()) == (LOUD, TEXTS, [])


@pytest.mark.parametrize("links", [True, False])
def test_equal_files_are_linked_where_they_can_be_and_copied_elsewhere(tv, calls, monkeypatch, links):
    if not links:
        refuse_links(monkeypatch.setattr)
    write_docs(tv, {1: "swordfish"})
    module(tv, CODE)
    pages = [Path(execute(tv, "out", page=PAGE, loud=column("loud", "shout"))["page"][0]) for _ in range(2)]
    assert pages[0].samefile(pages[1]) == links
    if not (links and UNDER_WINE):  # Wine cannot remove one link and leave the others read-only
        assert [page.stat().st_mode & 0o222 for page in pages] == [0, 0]
    tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.correct("out", 1, "loud", "fixed")
    tv.gc()
    tv.rebuild_catalog()
    assert Path(cells(tv, "out")["page"][0]).read_text() == "SWORDFISH"
    assert (len(calls.all()), tv.verify()) == (2, [])
    tv.delete_table("out")
    assert holding(tv.path, "SWORDFISH") == []
