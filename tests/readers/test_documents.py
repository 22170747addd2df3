import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from readers.samples import pdf

from tablevault.builders.functions.documents import extract_text
from tablevault.errors import ArgumentError

TEXT = "Café “society” – 5 €\n\nA naïve second paragraph.\n"


def docx(path, body, prolog=""):
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "word/document.xml", f'{prolog}<document xmlns="{namespace}"><body>{body}</body></document>'
        )
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_text(extract, encoding, line_end):
    assert extract("a.MD", TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_too_short_to_tell_its_code_page_is_read_in_the_one_that_is_given(extract, line_end):
    assert extract("a.MD", TEXT.replace("\n", line_end).encode("cp1252"), encoding="cp1252") == TEXT


def test_other_kinds_have_no_text(extract):
    assert extract("a.png", b"\x89PNG") is None
    assert extract_text(None) is None
    assert extract("empty.txt", b"") == ""


def test_html_gives_what_a_reader_sees(extract):
    page = """<!DOCTYPE html><title>Menu</title><style>p { color: red }</style>
        <script>if (a < b) write("<p>no</p>")</script><!-- hidden --><![unknown]>
        <h1>Fish &amp;
           chips</h1><p>Very <b>goo</b>d<br>indeed<svg><title>icon</title></svg>
        <ul><li>one<li>two</ul><pre>  a\n    b</pre>
        <table><tr><th>a<th>b<th>c<tr><td><p>1</p><td><td><p>3</p></table>AT&T"""
    assert extract("a.html", page) == (
        "Menu\n\nFish & chips\n\nVery good\nindeed\n\none\ntwo\n\n  a\n    b\n\na\tb\tc\n1\t\t3\n\nAT&T"
    )


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("windows-1251", "cp1251", "Привет"),
        ("Shift_JIS", "cp932", "日本語①"),
        ("iso-8859-1", "cp1252", "“café”"),
        ("windows-1251", "utf-8", "Привет"),
        ("utf-8", "utf-16", "café"),
        ("utf-8", "cp1252", "café"),
        ("nonsense", "utf-8", "café"),
    ],
)
def test_html_charset(extract, label, encoding, text):
    assert extract("a.htm", f'<meta charset="{label}"><p>{text}'.encode(encoding)) == text


def test_pdf_pages_from_many_threads(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.pdf").write_text(pdf([f"Report {number}", "Line two"], [], ["The end"]))
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(extract_text, [str(tmp_path / f"{number}.pdf") for number in range(40)]))
    assert texts == [f"Report {number}\nLine two\n\nThe end" for number in range(40)]


def test_docx_paragraphs_and_tables(tmp_path):
    def cell(*texts):
        return "<tc>" + "".join(f"<p><r><t>{text}</t></r></p>" for text in texts) + "</tc>"

    body = (
        "<p><pPr><tabs><tab/></tabs></pPr><r><t>Zo</t></r><r><t>ë</t><tab/><t>a</t><br/><t>b</t></r></p><p/>"
        f"<tbl><tr>{cell('x', 'y')}{cell('')}{cell('z')}</tr><tr>{cell('1')}{cell('2')}{cell('3')}</tr></tbl>"
        "<p><del><r><delText>old</delText><tab/></r></del><ins><r><t>new</t></r></ins></p>"
    )
    assert extract_text(docx(tmp_path / "a.docx", body)) == "Zoë\ta\nb\n\nx y\t\tz\n1\t2\t3\n\nnew"


def test_a_docx_with_entities_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="DOCTYPE"):
        extract_text(docx(tmp_path / "a.docx", "<p><t>&a;</t></p>", '<!DOCTYPE d [<!ENTITY a "x">]>'))


ENCRYPTION = f"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"%PDF-1.4 cut short", "damaged"),
        ("a.pdf", b"", "damaged"),
        pytest.param("a.pdf", pdf(["secret"], trailer=ENCRYPTION), "encrypted", id="encrypted pdf"),
        ("a.docx", b"PK\x03\x04 cut short", "damaged"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.txt", "text".encode("utf-16")[:-1], "cut short"),
    ],
)
def test_an_unreadable_document_is_named_without_its_folder(extract, tmp_path, name, content, cause):
    with pytest.raises(ArgumentError, match=f"^{name}.*{cause}") as caught:
        extract(name, content)
    assert str(tmp_path) not in str(caught.value)


def test_a_missing_document_or_a_folder_is_an_error(tmp_path):
    with pytest.raises(ArgumentError, match=r"^gone\.txt cannot be read: No such file"):
        extract_text(str(tmp_path / "gone.txt"))
    (tmp_path / "folder.txt").mkdir()
    with pytest.raises(ArgumentError, match="not a regular file"):
        extract_text(str(tmp_path / "folder.txt"))


def test_importing_the_readers_loads_no_heavy_package():
    script = (
        "import sys, tablevault; before = set(sys.modules)\n"
        "import tablevault.formats.tables.files, tablevault.formats.documents.files\n"
        "heavy = {'pyarrow', 'pandas', 'pypdfium2', 'python_calamine', 'chardet'}\n"
        "print(sorted(heavy & (set(sys.modules) - before)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
