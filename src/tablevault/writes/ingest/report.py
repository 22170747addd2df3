"""Say which of a folder's files could not be read, and which gave no text."""

from collections import Counter
from pathlib import PurePosixPath

import numpy as np

from tablevault.errors import warn
from tablevault.formats.documents.files import OCR_SUFFIXES
from tablevault.store.instances import Instance
from tablevault.values.keys import key_at

_SHOWN = 5


def report_files(instance: Instance, ocr: bool) -> None:
    failed: dict[int, str] = {}
    for name in instance.info.columns if instance.info.failed else ():
        failed = {row: mark.note for row, mark in instance.marks(name) if mark.state == "failed"} | failed
    empty = [row for row in np.flatnonzero(instance.stored("text").blanks()).tolist() if row not in failed]
    if not failed and not empty:
        return
    key, files = instance.key(), f'of {instance.info.rows:,} files in "{instance.table.name}"'
    if failed:
        causes = _some([f"{key_at(key, row)}: {failed[row]}" for row in sorted(failed)[:_SHOWN]], len(failed))
        warn("\n  ".join([f"{len(failed):,} {files} could not be read, so their text is failed:", *causes]))
    if empty:
        names = key[0].values(np.array(empty, np.int64))
        kinds = Counter(PurePosixPath(name).suffix.lower() for name in names)
        listed = ", ".join(f"{count:,} {kind or 'with no suffix'}" for kind, count in kinds.most_common())
        may_be_scans = not ocr and not OCR_SUFFIXES.isdisjoint(kinds)
        advice = "Pass ocr=True to read scans and pictures, or leave" if may_be_scans else "You can leave"
        examples = ", ".join(_some(names[:_SHOWN], len(names)))
        warn(
            f"{len(empty):,} {files} gave no text ({listed}): {examples}. "
            f"A prompt would be paid for without it. {advice} them out with glob=.",
            *(["ocr"] if may_be_scans else []),
            "glob",
        )


def _some(shown: list[str], total: int) -> list[str]:
    return [*shown, f"and {total - len(shown):,} more"] if total > len(shown) else shown
