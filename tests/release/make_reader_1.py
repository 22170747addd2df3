"""How `reader-1.tar.gz` was made by the first release. It stands for users' vaults, and is never made again.

Run as `python make_reader_1.py FOLDER` with `tests/` on the path. FOLDER's path is stored in the vault.
"""

import os
import sys
import tarfile
from pathlib import Path

from make_format_1 import anonymous
from readers.samples import docx, math, paragraph, pdf, pptx, shape, xlsx
from support import note

from tablevault import TableVault, call, report_usage

FILES = {
    "fraction.docx": docx(paragraph(f"<m:oMath>{math('f', num='3', den='4')}</m:oMath>")),
    "hyphen.pdf": pdf(["the har-", "vest"]).encode(),
    "plain.docx": docx(paragraph("A plain letter")),
    "plain.html": b"<p>H<sub>2</sub>O",
    "plain.pdf": pdf(["A plain page"]).encode(),
    "power.html": b"10<sup>4</sup> seeds",
    "slides.pptx": pptx(shape("A slide")),
}


def paid(text):
    """Stands for a model, whose address would count in each call's key."""
    report_usage(cost=0.01)
    return note(text or "")


def script(tv, folder):
    """What the user runs, before the upgrade and after it."""
    own = call("documents.extract_text", document="<<docs.artifact_name[self.key]>>")
    tv.ingest("docs", folder / "documents")
    tv.ingest("sales", folder / "sales.xlsx")
    tv.build("labels", rows="docs", columns={"label": call(paid, text="<<docs.text[self.key]>>")})
    tv.build("own", rows="docs", columns={"text": own, "label": call(paid, text="<<self.text[index]>>")})


if __name__ == "__main__":
    target, folder = Path(__file__).resolve().with_name("reader-1.tar.gz"), Path(sys.argv[1]).resolve()
    (folder / "documents").mkdir(parents=True)
    os.chdir(folder)
    for name, content in FILES.items():
        (folder / "documents" / name).write_bytes(content)
    (folder / "sales.xlsx").write_bytes(xlsx([["region", "n"], ["North", 1], [None, 2]], ["A2:A3"]))
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    script(TableVault("vault", "alice"), folder)
    with tarfile.open(target, "x:gz") as archive:
        for name in ("vault", "documents", "sales.xlsx"):
            archive.add(name, filter=anonymous)
