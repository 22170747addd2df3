"""Text that is not UTF-8: it is read rightly, the summary names its encoding, and `encoding=` overrides."""

import pytest
from support import cells

from tablevault.errors import ArgumentError

# Model-written.
PEOPLE = {
    "cp1250": {"name": ["Jiří Dvořák", "Věra Černá"], "city": ["Plzeň", "České Budějovice"]},
    "cp1254": {"name": ["Ayşe Yılmaz", "Çağrı Doğan"], "city": ["İstanbul", "Muğla"]},
    "cp1252": {"name": ["François Lefèvre", "José Muñoz"], "city": ["Besançon", "São Paulo"]},
    "cp1251": {"name": ["Иван Петров", "Анна Смирнова"], "city": ["Москва", "Новгород"]},
    "utf-16": {"name": ["Zoë", "Jiří"], "city": ["Köln", "Plzeň"]},
}


def csv(encoding):
    return "name,city\n" + "".join(f"{a},{b}\n" for a, b in zip(*PEOPLE[encoding].values(), strict=True))


def summary(tv, *arguments, **options):
    return tv.get_process(tv.ingest("t", *arguments, **options)).summary()


@pytest.mark.parametrize("mode", ["replace", "append"])
@pytest.mark.parametrize("encoding", PEOPLE)
def test_a_table_file_is_read_rightly_and_its_encoding_is_named(tv, saved, encoding, mode):
    said = summary(tv, saved("a.csv", csv(encoding).encode(encoding)), mode=mode)
    assert cells(tv, "t") == PEOPLE[encoding]
    assert f"read a.csv as {encoding};" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_not_named(tv, saved, encoding):
    assert "encoding" not in summary(tv, saved("a.csv", csv("cp1250").encode(encoding)))
    assert cells(tv, "t") == PEOPLE["cp1250"]


def test_the_option_overrides_all_but_a_byte_order_mark(tv, saved):
    text = "name\ncafé\n"
    assert "as mac-roman" in summary(tv, saved("a.csv", text.encode("mac_roman")), encoding="mac_roman")
    assert cells(tv, "t") == {"name": ["café"]}
    tv.ingest("marked", saved("b.csv", text.encode("utf-8-sig")), encoding="mac_roman")
    assert cells(tv, "marked") == {"name": ["café"]}
    with pytest.raises(ArgumentError, match=r"a\.csv, line 2: the text is not valid utf-8"):
        tv.ingest("t", saved("a.csv", text.encode("mac_roman")), encoding="utf-8")


@pytest.mark.parametrize(
    "text", ["é", "\x1b[31mred\x1b[0m", "\x1b$B$3$s\x1b(B", "GIF89a is a format", "a,b\n1,x\0y", "Ã©"]
)
def test_valid_utf_8_is_read_as_utf_8(extract, text):
    assert extract("a.txt", text) == extract("a.txt", text, encoding="cp1250") == text


def test_a_folder_counts_its_documents_in_each_encoding(tv, saved, tmp_path):
    saved("a.txt", csv("cp1250").encode("cp1250"))
    saved("b.txt", csv("cp1254").encode("cp1254"))
    saved("c.html", f"<pre>{csv('cp1250')}".encode("cp1250"))
    saved("d.txt", csv("cp1251"))
    said = summary(tv, tmp_path / "in")
    assert cells(tv, "t")["text"] == [csv("cp1250"), csv("cp1254"), csv("cp1250").strip(), csv("cp1251")]
    assert "read 2 documents as cp1250;" in said and "read 1 document as cp1254;" in said
    assert said.count("encoding=") == 2
    assert len(tv.sql("select * from _calls where detail like '%cp1250%'")) == 2


def test_a_folder_keeps_the_encoding_that_it_was_given(tv, saved, tmp_path):
    saved("a.txt", "café".encode("mac_roman"))
    saved("b.txt", "thé")
    tv.ingest("t", tmp_path / "in", encoding="mac_roman")
    saved("c.html", "<meta charset=koi8-r>Köln".encode("mac_roman"))
    assert "read 1 document as mac-roman;" in summary(tv, tmp_path / "in")
    assert cells(tv, "t")["text"] == ["café", "thé", "Köln"]


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [("iso-8859-1", "cp1252", "£5"), ("us-ascii", "utf-8", "£5"), ("iso-2022-jp", "iso2022_jp", "日本語")],
)
def test_an_email_is_read_by_its_label(extract, label, encoding, text):
    mail = f"Subject: a\nContent-Type: text/plain; charset={label}\n\n{text}"
    assert extract("a.eml", mail.encode(encoding)) == f"Subject: a\n\n{text}"


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", "a,b\n1,2\n".encode("utf-16-be")])
def test_a_wrong_utf_16_is_refused(tv, saved, content):
    with pytest.raises(ArgumentError, match=r"a\.csv: the text is not utf-16-le\. Pass"):
        tv.ingest("t", saved("a.csv", content), encoding="utf-16-le")
    with pytest.raises(ArgumentError, match="the text is not utf-16"):
        tv.ingest("t", saved("a.csv", b"a,b\n1,2\n"), encoding="utf-16")


def test_a_table_keeps_its_encoding_for_files_that_are_not_utf_8(tv, saved):
    path = saved("a.csv", "name\ncafé\n".encode("mac_roman"))
    tv.ingest("t", path, encoding="mac_roman")
    tv.ingest("t", path)
    assert len(tv.get_table_instances("t")) == 1
    tv.ingest("t", saved("b.csv", "name\nthé\n"), mode="append")
    tv.ingest("t", saved("c.jsonl", '{"name": "Köln"}'.encode("mac_roman")), mode="append")
    assert cells(tv, "t") == {"name": ["café", "thé", "Köln"]}
