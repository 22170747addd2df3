"""Kill the first write to a format 1 vault after each step of its upgrade.

Run with the folder that holds `vault`. Each kill leaves a copy beside it, whose path is printed.
"""

import os
import signal
import sys
from pathlib import Path

from guarantees.disks import copy_with_links
from guarantees.faults import Faults, skip_flushes

from tablevault import TableVault


def kill_at(step, root):
    if (pid := os.fork()) == 0:
        try:
            Faults(root, "kill", step).install()
            TableVault(root, "alice").create_table("new")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    skip_flushes()
    folder = Path(sys.argv[1]).resolve()
    for step in range(1, 100):
        copy_with_links(folder / "vault", root := folder / f"killed-{step}")
        kill_at(step, root)
        print(root, flush=True)
        if "format: 1" not in (root / "description.yaml").read_text():
            break
