"""The text of an email, from an .eml file or Outlook's .msg: its main headers, and then its body."""

import codecs
import email
import email.utils
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from email.errors import MessageError
from email.header import decode_header
from email.message import Message

from tablevault.errors import ArgumentError
from tablevault.formats.decoding import decode, decode_document, with_line_feeds
from tablevault.formats.documents.html import html_text, labelled_encoding
from tablevault.formats.documents.rtf import rtf_text
from tablevault.formats.packages import MAX_DEPTH, OLE_SIGNATURE

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
# Mail programs drop this markup from the plain copy of a message, and so change its numbers and tables.
_LOST_IN_PLAIN = re.compile(r"<(?:sup|sub|math)\b|\b(?:col|row)span\s*=", re.I)
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
# The standard library misses one that is padded with spaces, or ends in CR.
_SOFT_BREAK = re.compile(r"=[ \t]*(?:\r\n?|\n)")
_RECIPIENT_KIND, _COMPRESSED_RTF = 0x0C15, 0x1009


def eml_text(data: bytes, name: str) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = decode_document(data, name).encode()
    try:
        message = email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip())
        if not message.keys():
            raise ArgumentError(f"{name} is not an email: it has no headers.")
        return _Mail(name).text(message, 0)
    except (MessageError, RecursionError, ValueError) as error:
        raise ArgumentError(f"{name} is damaged, or is not an email: {error}.") from None


class _Mail:
    def __init__(self, name: str) -> None:
        self._name = name

    def text(self, message: Message, depth: int) -> str:
        raw = {key.title(): value for key, value in reversed(list(message.raw_items()))}
        charset = next(filter(None, message.get_charsets()), None)
        headers = {key: self.header(raw[key], charset) for key in _HEADERS if key in raw}
        attachments: list[str] = []
        body = self._body(message, attachments, depth)
        return _laid_out(headers, attachments, body)

    def header(self, value: str, charset: str | None = None) -> str:
        """`charset` is the body's, and holds for a header's bytes too, unless those are UTF-8."""
        data = value.encode("utf-8", "surrogateescape")
        value = self._decoded(data, "utf-8" if data.decode(errors="ignore").encode() == data else charset)
        return re.sub(r"=\?[^?\s]+\?[BbQq]\?[^?]*\?=(?:\s+=\?[^?\s]+\?[BbQq]\?[^?]*\?=)*", self._words, value)

    def _words(self, match: re.Match[str]) -> str:
        words = decode_header(match[0])
        return "".join(part if isinstance(part, str) else self._decoded(part, label) for part, label in words)

    def _body(self, part: Message, attachments: list[str], depth: int) -> str:
        kind = part.get_content_type()
        if kind in _ENCRYPTED:
            raise ArgumentError(f"{self._name} is encrypted. Save a decrypted copy.")
        if depth > MAX_DEPTH:
            raise ValueError(f"its parts are nested more than {MAX_DEPTH} deep")
        payload = part.get_payload() if part.is_multipart() else []
        inner = [each for each in payload if isinstance(each, Message)]
        if kind == "message/rfc822":
            return "\n\n".join(filter(None, (self.text(each, depth + 1) for each in inner)))
        texts = [self._body(each, attachments, depth + 1) for each in inner]
        if kind == "multipart/alternative":
            pages = (self._content(each) for each in part.walk() if each.get_content_type() == "text/html")
            return next(filter(None, texts[::-1] if any(map(_LOST_IN_PLAIN.search, pages)) else texts), "")
        if inner:
            return "\n\n".join(filter(None, texts))
        if part.get_content_disposition() != "attachment" and kind in ("text/plain", "text/html"):
            return html_text(self._content(part)) if kind == "text/html" else self._content(part).strip()
        given = part.get_param("filename", header="content-disposition") or part.get_param("name")
        if isinstance(given, tuple):  # a charset, a language and the name's bytes
            attachments.append(self._decoded(given[2].encode("latin-1", "replace"), given[0]))
        elif file_name := part.get_filename():
            attachments.append(self.header(file_name))
        elif kind.startswith("multipart/"):
            raise ValueError("its parts cannot be told apart")
        return ""

    def _content(self, part: Message) -> str:
        if transfer := str(part.get("Content-Transfer-Encoding", "")).strip().lower():
            part.replace_header("Content-Transfer-Encoding", transfer)  # the library does not trim it
        is_quoted = transfer == "quoted-printable"
        if is_quoted and isinstance(encoded := part.get_payload(), str) and encoded.isascii():
            part.set_payload(_SOFT_BREAK.sub("", encoded))
        data = part.get_payload(decode=True)
        return self._decoded(data, part.get_content_charset()) if isinstance(data, bytes) else ""

    def _decoded(self, data: bytes, charset: str | None) -> str:
        """Mail is often labelled wrongly, so a label that does not fit the bytes is passed over."""
        # Programs write ASCII or Latin-1 by default, also over UTF-8. Any other label was chosen.
        with suppress(ArgumentError):
            if (encoding := labelled_encoding(charset)) == "cp1252":
                return decode_document(data, self._name, encoding)
            return with_line_feeds(decode(data, self._name, encoding, remedy=""))
        return decode_document(data, self._name)


def msg_text(data: bytes, name: str) -> str:
    from compressed_rtf import decompress
    from oxmsg import Message as OutlookMessage

    if not data.startswith(OLE_SIGNATURE):
        raise ArgumentError(f"{name} is not an Outlook message. If it is an email as text, name it .eml.")
    try:
        message = OutlookMessage.load(io.BytesIO(data))
        recipients: dict[int | None, list[str]] = {}
        for each in message.recipients:
            address = each.email_address
            shown = address if each.name in ("", address) else f"{each.name} <{address}>".removesuffix(" <>")
            recipients.setdefault(each.properties.int_prop_value(_RECIPIENT_KIND) or 1, []).append(shown)
        to, cc = ", ".join(recipients.get(1, [])), ", ".join(recipients.get(2, []))
        date = email.utils.format_datetime(message.sent_date) if message.sent_date else ""
        headers = dict(zip(_HEADERS, (message.sender or "", to, cc, date, message.subject), strict=True))
        attachments = [each.file_name for each in message.attachments if each.file_name]
        body, page = (message.body or "").strip("\0 \r\n"), message.html_body or ""
        packed = None if body or page else message.properties.binary_prop_value(_COMPRESSED_RTF)
        rich, kind = decompress(packed) if packed else b"", message.message_class
    except Exception as error:  # these libraries have no errors of their own
        raise ArgumentError(f"{name} is damaged, or is not an Outlook message: {error}.") from None
    if not kind and not any(headers.values()):
        raise ArgumentError(f"{name} is an Office file, but not an Outlook message.")
    if page and (not body or _LOST_IN_PLAIN.search(page)):
        body = html_text(with_line_feeds(page))
    headers["From"] = _Mail(name).header(headers["From"])
    return _laid_out(headers, attachments, rtf_text(rich, name) if rich else with_line_feeds(body))


def _laid_out(headers: Mapping[str, str], attachments: list[str], body: str) -> str:
    fields = {**headers, "Attachments": ", ".join(attachments)}
    texts = {key: " ".join(value.strip("\0").split()) for key, value in fields.items()}
    lines = [f"{key}: {text}" for key, text in texts.items() if text]
    return "\n\n".join(filter(None, ["\n".join(lines), body]))
