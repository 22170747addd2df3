"""Files that give no text, OCR, and text by page."""

import io

import pandas as pd
import pypdfium2
import pytest
from model_server import ModelServer
from PIL import Image, ImageDraw, ImageFont
from readers.samples import epub, pdf, pptx, shape
from support import cells

from tablevault import ArgumentError, ExecutionError, TableVaultWarning, call, llm
from tablevault.builders.functions.documents import extract_pages

pytestmark = pytest.mark.filterwarnings("error::tablevault.errors.TableVaultWarning")


def picture(text, format):
    image, data = Image.new("RGB", (1200, 130), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((40, 40), text, "black", ImageFont.load_default(40))
    image.save(data, format)
    return data.getvalue()


def test_ingest_says_how_many_files_of_which_kinds_gave_no_text(tv, saved, tmp_path):
    for name, content in {
        "a.pdf": pdf([]),
        "b.PDF": pdf([], []),
        "c.txt": " \n",
        "d.zip": "PK",
        "e.txt": "x",
    }.items():
        saved(name, content)
    wanted = r'4 of 5 files in "docs" gave no text \(2 .pdf, 1 .txt, 1 .zip\): a.pdf, b.PDF.*ocr=True'
    with pytest.warns(TableVaultWarning, match=wanted):
        tv.ingest("docs", tmp_path / "in")
    assert cells(tv, "docs")["text"] == ["", "", " \n", None, "x"]


@pytest.mark.parametrize(
    ("prompt", "note"),
    [
        ("Label <<docs.text[self.key]>>", "3 of 4 rows had a null in their prompt, or only empty text,"),
        ("<<docs.text[self.key]>>.", "3 of 4 rows had a null in their prompt, or only empty text,"),
        (
            "<<docs.title[id::0]>> <<docs.text[id::<<self.id[index]>>]>>",
            "3 of 4 rows had a null in their prompt, or only empty text,",
        ),
        ("<<docs.title[self.key]>>: <<docs.text[self.key]>>", "1 of 4 rows had a null in their prompt,"),
        ("The same for all", None),
    ],
)
def test_a_prompt_with_only_empty_text_is_reported_like_a_null_one(tv, prompt, note):
    tv.ingest(
        "docs", pd.DataFrame({"id": range(4), "text": ["a", "", " \n", None], "title": "T"}), primary_key="id"
    )
    with ModelServer() as server:
        done = tv.build(
            "out", rows="docs", columns={"a": llm(prompt, model="openai/gpt-4o-mini", base_url=server.url)}
        )
    assert list(tv.get_process(done).notes) == ([f"a: {note} written as nothing"] if note else [])


def test_ocr_reads_scans_and_pictures_once_and_stays_on(tv, saved, tmp_path):
    mixed = pypdfium2.PdfDocument(pdf(["Typed page"], []).encode())
    mixed.import_pages(pypdfium2.PdfDocument(picture("Harvest of 1250 seeds", "PDF")))
    mixed.save(data := io.BytesIO())
    saved("a.pdf", data.getvalue())
    saved("b.png", picture("Rent is due in May", "PNG"))
    saved("c.jpg", "not a picture")
    with pytest.warns(TableVaultWarning, match="c.jpg: the file is damaged, or is not a picture"):
        tv.ingest("docs", tmp_path / "in", ocr=True)
    assert cells(tv, "docs")["text"] == ["Typed page\n\nHarvest of 1250 seeds", "Rent is due in May", None]
    again = tv.get_process(tv.ingest("copy", tmp_path / "in", glob=["*.pdf", "*.png"], ocr=True))
    assert (again.computed, again.reused) == (0, 2)

    tv.ingest("copy", tmp_path / "in", glob="*.png")
    assert cells(tv, "copy")["text"] == ["Rent is due in May"]
    with pytest.warns(TableVaultWarning, match="gave no text"):
        tv.ingest("copy", tmp_path / "in", glob="*.png", ocr=False)
    assert cells(tv, "copy")["text"] == [None]


def test_each_chunk_cites_its_page(tv, saved, tmp_path):
    saved("a.pdf", pdf(["One two.", "Three."], [], ["Four."]))
    tv.ingest("docs", tmp_path / "in")
    pages = call("documents.extract_pages", document="<<docs.artifact_name[self.key]>>")
    chunks = call("documents.split_pages", pages="<<self.pages[index]>>", size=10)
    tv.build("paged", rows="docs", columns={"pages": pages, "chunks": chunks})
    assert cells(tv, "paged")["pages"] == [["One two.\nThree.", "", "Four."]]
    assert cells(tv, "paged")["chunks"] == [
        [{"page": 1, "text": "One two."}, {"page": 1, "text": "Three."}, {"page": 3, "text": "Four."}]
    ]


def test_slides_and_chapters_are_pages(saved):
    assert extract_pages(saved("a.pptx", pptx(shape("One"), "", shape("Three")))) == ["One", "", "Three"]
    assert extract_pages(saved("a.epub", epub("One", "Two"))) == ["One", "Two"]
    assert extract_pages(saved("a.txt", "One\n\nTwo")) == ["One\n\nTwo"]
    assert extract_pages(saved("a.png", "")) is None


@pytest.mark.parametrize("column", ["text", "file_name"])
def test_pages_of_the_wrong_column_are_an_error_and_not_null(tv, saved, tmp_path, column):
    saved("a.txt", "Some words. " * 500)
    tv.ingest("docs", tmp_path / "in")
    pages = call("documents.extract_pages", document=f"<<docs.{column}[self.key]>>")
    with pytest.raises(ExecutionError, match=r"No such file.{,200}artifact_name"):
        tv.build("paged", rows="docs", columns={"pages": pages})


@pytest.mark.parametrize("options", [{}, {"ocr": True}])
def test_ingest_of_one_document_says_how_to_read_it(tv, saved, options):
    with pytest.raises(ArgumentError, match=r"ingest its folder with glob='a\.pdf'"):
        tv.ingest("docs", saved("a.pdf", pdf(["One"])), **options)
