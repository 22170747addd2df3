"""Turn a file's bytes into text, or say why that would be a guess."""

import codecs
import re

from tablevault.errors import ArgumentError

ZIP_SIGNATURE = b"PK\x03\x04"
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # old Office files, and new ones with a password

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_BINARY_KINDS = {
    ZIP_SIGNATURE: "a zip archive, such as an .xlsx or .docx file",
    OLE_SIGNATURE: "an Office file, such as .xls or .doc",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"\x1f\x8b\x08": "a gzip archive",
}
_SAMPLE_BYTES = 65_536
_CONTROL_BYTES = bytes([*range(1, 8), *range(14, 26), *range(28, 32)])
_ASCII_BYTES = bytes(range(128))

# Nearly any bytes decode as Windows-1252. These do so into something that no Western language writes.
_NOT_WESTERN = re.compile(
    rb"[\x80-\x83\x86-\x90\x98-\x9f\xa1-\xaa\xac-\xba\xbc-\xff]{4,}"  # whole words: Cyrillic, Greek, CJK
    rb"|(?<=[A-Za-z])[\xa3\xa5\xaf\xb1\xb3\xb9\xbc\xbe\xbf](?=[a-z])"  # symbols in words: Central European
    rb"|(?<=[a-z])[\x82\x84\x87-\x8a\x8c\x8e\x9f]"  # Mac Roman and DOS accents
    rb"|\x83."  # Shift JIS katakana
)


def decode(data: bytes, name: str, encoding: str | None = None, *, remedy: str) -> str:
    """Decode by byte-order mark, else `encoding`, else as UTF-16, UTF-8 or Windows-1252, whichever fits.

    `remedy` is the sentence that ends an error about the encoding.
    """
    for signature, kind in _BINARY_KINDS.items():
        if data.startswith(signature):
            raise ArgumentError(f"{name} is not text but {kind}. Unpack it, or give it the right suffix.")
    marked = next((codec for mark, codec in _MARKS if data.startswith(mark)), None)
    if known := marked or encoding or _unmarked_utf16(data):
        try:
            return data.decode(known).lstrip("\ufeff")
        except UnicodeError as error:
            before = data[: getattr(error, "start", 0)].decode(known, "replace")
            line = before.count("\n") + 1
            advice = "The file is damaged or cut short." if marked else remedy
            raise ArgumentError(f"{name}, line {line}: the text is not valid {known}. {advice}").advising(
                "encoding"
            ) from None
    if _is_binary(data[:_SAMPLE_BYTES]):
        raise ArgumentError(f"{name} holds binary data, or text in an unknown encoding. {remedy}").advising(
            "encoding"
        )
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        start = error.start
    sample = data[max(0, start - _SAMPLE_BYTES) : start + _SAMPLE_BYTES]
    if _is_mostly_utf8(sample):
        cause = "a byte is not valid UTF-8, though the text around it is"
    elif (text := _western(data, sample)) is not None:
        return text
    else:
        cause = f"the text is neither UTF-8 nor Windows-1252{_likely_encoding(sample)}"
    line = data.count(b"\n", 0, start) + 1
    raise ArgumentError(f"{name}, line {line}: {cause}. {remedy}").advising("encoding")


def decode_document(data: bytes, name: str, encoding: str | None = None) -> str:
    return with_line_feeds(decode(data, name, encoding, remedy="Save it as UTF-8."))


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_utf16(data: bytes) -> str | None:
    """Spaces, digits and Latin letters have a zero high byte, so UTF-16 has zeros on one side."""
    sample = data[:_SAMPLE_BYTES]
    if b"\0" not in sample or len(data) % 2:
        return None
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) < max(2, len(sample) / 16, 8 * min(even, odd)):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _is_binary(sample: bytes) -> bool:
    controls = len(sample) - len(sample.translate(None, _CONTROL_BYTES))
    zeros = sample.count(0)
    return zeros > 0 and (controls > len(sample) / 20 or zeros == len(sample))


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - invalid >= invalid


def _western(data: bytes, sample: bytes) -> str | None:
    strange = sum(len(run) for run in _NOT_WESTERN.findall(sample) if len(run) < 4 or len(set(run)) > 1)
    if strange > len(sample.translate(None, _ASCII_BYTES)) / 5:
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def _likely_encoding(sample: bytes) -> str:
    from charset_normalizer import from_bytes

    # Whole lines, so that no multi-byte character is cut.
    lines = sample.split(b"\n")
    best = from_bytes(b"\n".join(lines[1:-1]) if len(sample) >= _SAMPLE_BYTES else sample).best()
    return f" (it may be {best.encoding})" if best else ""
