"""How `reader-2.tar.gz` was made by release 0.2.0. It stands for users' vaults, and is never made again.

Run as `python make_reader_2.py FOLDER` with `tests/` on the path. FOLDER's path is stored in the vault.
"""

import os
import sys
import tarfile
from pathlib import Path

from make_format_1 import anonymous
from make_reader_1 import paid
from readers.samples import pptx, shape, xlsx

from tablevault import TableVault, call

# Model-written.
CZECH = "name,city\nJiří Dvořák,Plzeň\nVěra Černá,České Budějovice\n"
FILES = {
    "mixed/czech.txt": CZECH.encode("cp1250"),
    "mixed/plain.txt": "Zoë in Köln".encode(),
    "mixed/power.html": b"10<sup>4</sup> seeds",
    "mixed/slides.pptx": pptx(shape("A slide")),
    "sound/plain.txt": CZECH.encode(),
    "sound/power.html": b"10<sup>5</sup> seeds",
    "sound/western.txt": "Le garçon a déjà mangé à côté de la fenêtre.".encode("cp1252"),
    "czech.csv": CZECH.encode("cp1250"),
    "drop/czech.csv": CZECH.encode("cp1250"),
    "unicode.csv": CZECH.encode(),
    "sales.xlsx": xlsx([["region", "n"], ["North", 1], [None, 2]], ["A2:A3"]),
}


def make(tv, folder):
    for name in ("mixed", "sound", "czech.csv", "unicode.csv", "sales.xlsx"):
        tv.ingest(Path(name).stem, folder / name)
    tv.ingest("named", folder / "czech.csv", encoding="cp1250")
    tv.ingest("added", f"{folder}/drop/*.csv", mode="append")
    tv.ingest("first", folder / "sales.xlsx", primary_key="n", reader=1)
    tv.build("regions", rows="first", columns={"label": call(paid, text="<<first.region[self.key]>>")})
    tv.build("labels", rows="mixed", columns={"label": call(paid, text="<<mixed.text[self.key]>>")})
    document = "<<sound.artifact_name[self.key]>>"
    tv.build("paged", rows="sound", columns={"pages": call("documents.extract_pages", document=document)})


if __name__ == "__main__":
    target, folder = Path(__file__).resolve().with_name("reader-2.tar.gz"), Path(sys.argv[1]).resolve()
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    os.chdir(folder)
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    make(TableVault("vault", "alice"), folder)
    with tarfile.open(target, "x:gz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
