"""Turn a file's bytes into text. chardet tells the encoding of what is not UTF-8."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tablevault.errors import ArgumentError

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SEVEN_BIT = ("iso2022", "utf-7", "hz")  # these write any text in ASCII bytes, which are valid UTF-8
_USED: ContextVar[set[str]] = ContextVar("encodings_used")


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def encoding_of(data: bytes) -> str | None:
    """Python's name for the encoding of `data`, or None if it is not text."""
    # UTF-16 with only ASCII characters is valid UTF-8 too, so zero bytes need a second look.
    if (is_valid := _is_utf8(data)) and b"\0" not in data:
        return "utf-8"
    from chardet import EncodingEra, detect

    era = EncodingEra.MODERN_WEB
    guess = detect(data, max_bytes=len(data), encoding_era=era, prefer_superset=True, compat_names=False)
    found = guess["encoding"]
    return "utf-8" if is_valid and not str(found).startswith(("utf-16", "utf-32")) else found


def decode(data: bytes, name: str, encoding: str | None = None, *, remedy: str) -> str:
    """Only a byte-order mark overrides `encoding`. `remedy` is the sentence that ends an error."""
    is_marked = data.startswith(_BYTE_ORDER_MARKS)
    if (encoding := encoding if encoding and not is_marked else encoding_of(data)) is None:
        message = f"{name} holds binary data, or text in an unknown encoding. {remedy}"
        raise ArgumentError(message).advising("encoding")
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].decode(encoding, "replace").count("\n") + 1
        advice = "The file is damaged or cut short." if is_marked else remedy
        message = f"{name}, line {line}: the text is not valid {encoding}. {advice}"
        raise ArgumentError(message).advising("encoding") from None
    note_encodings([codecs.lookup(encoding).name])
    return text.lstrip("\ufeff")


def decode_document(data: bytes, name: str, encoding: str | None = None) -> str:
    """As `decode`, with `\\n` line ends. `encoding` is only for a document that is not UTF-8."""
    if encoding and not encoding.startswith(_SEVEN_BIT) and _is_utf8(data):
        encoding = None
    return with_line_feeds(decode(data, name, encoding, remedy="Save it as UTF-8."))


def decode_table(data: bytes, name: str, encoding: str | None) -> str:
    """As `decode`. A table keeps its `encoding`, so that must not garble a later file which is UTF-8."""
    is_legacy = encoding and not codecs.lookup(encoding).name.startswith("utf")
    if is_legacy and not data.isascii() and _is_utf8(data):
        encoding = None
    remedy = "Pass the file's encoding=, or save it as UTF-8."
    text = decode(data, name, encoding, remedy=remedy)
    # Almost any bytes are valid UTF-16, but their line breaks then vanish.
    if encoding and not re.search("[\r\n]", text) and re.search(b"[\r\n]", data):
        raise ArgumentError(f"{name}: the text is not {encoding}. {remedy}").advising("encoding")
    return text


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        remedy = "Use a name such as utf-8, cp1252 or shift_jis."
        raise ArgumentError(f"encoding {encoding!r} is not a text encoding. {remedy}") from None


@contextmanager
def encodings_used() -> Iterator[set[str]]:
    """Collect the encodings, other than UTF-8, of all that this thread decodes meanwhile."""
    token = _USED.set(set())
    try:
        yield _USED.get()
    finally:
        _USED.reset(token)


def note_encodings(encodings: Iterable[str]) -> None:
    _USED.get(set()).update(each for each in encodings if not each.startswith("utf-8"))


def encoding_note(what: str, encoding: str) -> str:
    """The line of a summary that names an encoding."""
    return f"read {what} as {encoding}; if that is wrong, pass encoding="
