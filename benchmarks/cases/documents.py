"""Reading a folder of PDFs, against calling PDFium in a loop."""

import random
import textwrap
from contextlib import closing
from pathlib import Path
from statistics import median

import pypdfium2
import workload
from measure import Result, expect, scaled, timed

PAGES = 10
REPEATS = 3
_WORDS = "the of a harvest seeds rent repairs tenant shall within days report total annual field water"


def documents(folder: Path, scale: float) -> list[Result]:
    count = scaled(500, scale, least=10)
    (source := folder / "pdfs").mkdir()
    for number in range(count):
        (source / f"{number:05}.pdf").write_bytes(_pdf(random.Random(number)))
    workload.open_vault(folder / "warm-up").ingest("docs", source, glob="00000.pdf")
    ours, loops = [], []
    for repeat in range(REPEATS):
        with timed() as loop:
            wanted = [_text(path) for path in sorted(source.iterdir())]
        tv = workload.open_vault(folder / f"vault-{repeat}")
        with timed() as ingest:
            tv.ingest("docs", source)
        expect("texts", tv.get_dataframe("docs")["text"].tolist(), wanted)
        ours.append(ingest.seconds)
        loops.append(loop.seconds)
    work = f"ingest {count:,} PDFs of {PAGES} pages, against PDFium in a loop"
    measured = f"{median(ours):.2f} s against {median(loops):.2f} s"
    return [Result(work, measured, median(ours) / median(loops), at_most=1.5)]


def _text(path: Path) -> str:
    with closing(pypdfium2.PdfDocument(path)) as document:
        pages = [page.get_textpage().get_text_range() for page in document]
    return "\n\n".join(pages).replace("\r\n", "\n")


def _pdf(chance: random.Random) -> bytes:
    """Full pages of words. One in twenty is a number, which the reader must check for a raised digit."""
    kids = " ".join(f"{4 + 2 * page} 0 R" for page in range(PAGES))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {PAGES}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for _ in range(PAGES):
        words = chance.choices(_WORDS.split(), k=600)
        words[::20] = (str(chance.randrange(10_000)) for _ in words[::20])
        lines = " ".join(f"({line}) Tj T*" for line in textwrap.wrap(" ".join(words), 90))
        content = f"BT /F 10 Tf 14 TL 50 750 Td {lines} ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {len(objects) + 2} 0 R"
            "/Resources<</Font<</F 3 0 R>>>>>>",
            f"<</Length {len(content)}>>\nstream\n{content}\nendstream",
        ]
    body, offsets = "%PDF-1.4\n", []
    for number, content in enumerate(objects, 1):
        offsets.append(f"{len(body):010} 00000 n \n")
        body += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    index = f"xref\n0 {size}\n0000000000 65535 f \n{''.join(offsets)}trailer\n<</Size {size}/Root 1 0 R>>\n"
    return f"{body}{index}startxref\n{len(body)}\n%%EOF\n".encode()
