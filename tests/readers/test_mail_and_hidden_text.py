import base64
import quopri
from urllib.parse import quote

import pytest

from tablevault.formats.documents.html import html_text
from tablevault.formats.documents.mail import eml_text


@pytest.mark.parametrize("transfer", ["8bit", "base64", "quoted-printable"])
@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("iso-8859-8-i", "iso8859-8", "שלום"),
        ("windows-874", "cp874", "สวัสดี"),
        ("gb2312", "gb18030", "朱镕基 𠀀"),
        ("gb2312", "gbk", "谢谢"),  # valid UTF-8 too
        ("shift_jis", "cp932", "①髙橋"),
        ("ks_c_5601-1987", "cp949", "똠방"),
        ("iso-2022-kr", "iso2022_kr", "안녕"),
        ("us-ascii", "utf-8", "café"),
    ],
)
def test_mail_is_read_by_its_charset(label, codec, text, transfer):
    data = text.encode(codec)
    body = {"8bit": data, "base64": base64.b64encode(data), "quoted-printable": quopri.encodestring(data)}
    head = (
        f"Subject: =?{label}?B?{base64.b64encode(data).decode()}?=\n"
        "Content-Type: multipart/mixed; boundary=b\n\n"
        f"--b\nContent-Disposition: attachment; filename*={label}''{quote(data)}\n\nx\n"
        f"--b\nContent-Type: text/plain; charset={label}\nContent-Transfer-Encoding: {transfer} \n\n"
    )
    read = eml_text(head.encode() + body[transfer] + b"\n--b--\n", "a.eml")
    assert read == f"Subject: {text}\nAttachments: {text}\n\n{text}"


@pytest.mark.parametrize("transfer", [b"8bit", b"quoted-printable"])
def test_a_header_of_raw_bytes_has_the_bodys_charset(transfer):
    data = "שלום".encode("iso8859-8")
    mail = b"Subject: %s\nContent-Type: text/plain; charset=iso-8859-8-i\nContent-Transfer-Encoding: %s\n\n%s"
    assert eml_text(mail % (data, transfer, data), "a.eml") == "Subject: שלום\n\nשלום"


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("a <div hidden>x<div>x</div>x<br></div>b", "a b"),
        ('a <span style="color:red; DISPLAY: none">x</span>b', "a b"),
        ("a <input hidden>b <img hidden/>c", "a b c"),
        ("<p hidden>x<p>a", "a"),
        ("<ol><li>a<li hidden>x<ul><li>x<li>x</ul><li>b</ol>", "1. a\n2. b"),
        ("<ul><li hidden>x</ul>a", "a"),
        ("<table><tr><td>a<td hidden>x<td>b<tr hidden><td>x<tr><td>c<td>d</table>", "a\tb\nc\td"),
        ("<div><b hidden>x</div>a", "a"),
        ("<div hidden><script>x</script><math><mi>x</mi></math></i>x</div>a", "a"),
        ('<body hidden><p aria-hidden="true">a<p hidden="until-found">b', "a\n\nb"),
    ],
)
def test_hidden_html_is_left_out(markup, text):
    assert html_text(markup) == text
