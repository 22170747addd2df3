"""A document's text says what the document says."""

import hashlib

import pytest
from readers import cases
from readers.samples import archive, docx, epub, form, paragraph, pdf, rtf, run
from support import SHARED_DATA, needs_real_data

from tablevault.builders.functions.documents import extract_text
from tablevault.errors import ArgumentError


def each(names, examples):
    return pytest.mark.parametrize(names, examples, ids=[f"{n}-{row[0]}" for n, row in enumerate(examples)])


@each("name, content", cases.POWERS)
def test_a_power_stays_a_power(extract, name, content):
    assert extract(name, content).split() == ["10^4", "seeds"]


@each("name, content, text", cases.INLINE)
def test_dropped_markup_changes_no_number(extract, name, content, text):
    assert extract(name, content) == text


@each("name, content, text", cases.EQUATIONS)
def test_equations_are_readable(extract, name, content, text):
    assert extract(name, content) == text


@each("name, content, text", [*((*case, cases.TABLE) for case in cases.TABLES), *cases.MORE_TABLES])
def test_every_value_stays_in_its_column(extract, name, content, text):
    assert extract(name, content) == text


@each("name, content, text", [*cases.NUMBERS, *((*case, cases.NOTE) for case in cases.NOTES)])
def test_clauses_have_their_numbers_and_notes(extract, name, content, text):
    assert extract(name, content) == text


@each("name, content, text", cases.PDFS)
def test_a_pdf_gives_its_form_values_and_whole_words(extract, name, content, text):
    assert extract(name, content) == text


@each("name, content, text", cases.KINDS)
def test_slides_books_mail_and_the_other_kinds(extract, name, content, text):
    assert extract(name, content) == text


@each(
    "name, content, text",
    [
        (
            "a.html",
            "<p>H<sub>2</sub>O on the 1<sup>st</sup><sup>[2]</sup> <s>no</s> Acme<sup>®</sup><ul><li>a</ul>",
            "H2O on the 1st[2] no Acme®\n\na",
        ),
        (
            "a.html",
            "<table><tr><th colspan=2>Title<tr><td>a<br>b<td><table><tr><td>c<td>d</table></table>",
            "Title\na\nb\n\nc\td",
        ),
        (
            "a.docx",
            docx(
                cases.item("bullet", 3) + paragraph(run("2") + run("nd", cases.UP)), numbering=cases.NUMBERING
            ),
            "bullet\n\n2nd",
        ),
        (
            "a.pdf",
            pdf(["2024 10", "20 3rd", "10-", "20"], "(12) Tj /F 8 Tf 0 -14 Td (34) Tj"),
            "2024 10\n20 3rd\n10-\n20\n\n12\n34",
        ),
        ("a.pdf", pdf("0 1 -1 0 300 300 Tm (1234 56) Tj"), "1234 56"),
        ("a.pdf", form("/FT/Tx/T(Name)"), "Order"),
        ("a.html", "<nav><ol><li>Home<li>News</ol></nav>", "Home\nNews"),
    ],
)
def test_a_document_that_was_right_has_the_very_same_text(extract, name, content, text):
    """As the first release gave it, so that the calls made with it are reused."""
    assert extract(name, content) == text


@pytest.mark.parametrize("line_end", ["\n", "\r", "  \r\n"])
def test_an_email_reads_alike_with_any_line_ends(extract, line_end):
    assert "Да, one line" in extract("a.eml", cases.MAIL.replace("=\n line", f"={line_end} line"))


_LOCK = '<encryption><CipherReference URI="book/part%201.xhtml"/></encryption>'


@each(
    "name, content, cause",
    [
        ("a.pptx", archive({"other.xml": "<a/>"}), "damaged"),
        ("a.pptx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"),
        ("a.odt", archive({"META-INF/manifest.xml": "<a><encryption-data/></a>"}), "encrypted"),
        ("a.epub", epub("x", **{"META-INF/encryption.xml": _LOCK}), "encrypted"),
        ("a.rtf", rtf("text")[:-1], "cut short"),
        ("a.rtf", "plain text", "not an .rtf file"),
        ("a.eml", "plain text", "no headers"),
        ("a.eml", "Content-Type: application/pkcs7-mime\n\nabc", "encrypted"),
        ("a.msg", "Subject: x", "name it .eml"),
        ("a.xlsx", "a,b", "not a workbook"),
    ],
)
def test_a_bad_file_of_each_kind_names_its_cause(extract, name, content, cause):
    with pytest.raises(ArgumentError, match=f"^{name}.*{cause}"):
        extract(name, content)


@needs_real_data
@pytest.mark.parametrize(
    ("name", "passage"),
    [
        ("equations.docx", "(550×10^-6 mm))/(2.5 mm)=2.2×10^-4"),
        ("libreoffice-form.pdf", "First Name: Alice"),
        ("list_after_num_headers.docx", "1. ĐỐI TƯỢNG ÁP DỤNG"),
        ("multicolumn.pdf", "consectetuer adipiscing elit"),
        ("right_to_left_01.pdf", "الإنتاجية وحل المشكلات من خلال"),
        ("test.epub", "Chapter 1: Test Content\n\nThis is a test paragraph"),
        ("test.pptx", "\t2000\t2001\t2002\t2003"),
        ("test_outlook_msg.msg", "Subject: Test Email Message\n\nThis is the body"),
    ],
)
def test_real_documents(name, passage):
    path = str(SHARED_DATA / "documents" / name)
    assert passage in extract_text(path)


@needs_real_data
@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("test.docx", "d600bfa9c24cac3b"),
        ("test_with_comment.docx", "03bc9ffc90a30465"),
        ("SPARSE-2024-INV-1234_borderless_table.pdf", "855e24a6eb8df736"),
    ],
)
def test_real_documents_that_were_right_have_the_text_that_the_first_release_gave(name, digest):
    text = extract_text(str(SHARED_DATA / "documents" / name))
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ("<td>Main St<br>Leeds<td>12", "Main St Leeds\t12"),
        ("<td><p>a</p><p>b</p><td><br>c<td><td><div>d</div><div>e</div>", "a b\tc\t\td e"),
        ("<td><p>a</p><p>b</p>", "a\n\nb"),
        (f"<td>Menu<td><p>{'a' * 2000}<p>b", f"Menu\t{'a' * 2000}\n\nb"),
    ],
    ids=["break", "blocks", "one cell", "layout"],
)
def test_a_break_in_an_html_cell_does_not_split_its_row(saved, row, text):
    assert extract_text(saved("a.html", f"<table><tr>{row}</table>")) == text
