"""The text of an EPUB book: its chapters, in reading order."""

from tablevault.errors import ArgumentError
from tablevault.formats.document_formats.html import page_text
from tablevault.formats.document_formats.packages import beside, opened


def chapters(data: bytes, name: str, reader: int) -> list[str]:
    with opened(data, name, ".epub") as package:
        root = package.tree("META-INF/container.xml").find(".//rootfile")
        if root is None:
            raise ValueError("it names no contents")
        contents = package.tree(index := beside("", root.get("full-path", "")))
        items = {item.get("id"): item for item in contents.iterfind("manifest/item")}
        locked = package.optional_tree("META-INF/encryption.xml").iter("CipherReference")
        encrypted = {beside("", each.get("URI", "")) for each in locked}  # often only the fonts
        texts = []
        for entry in contents.iterfind("spine/itemref"):
            if (item := items.get(entry.get("idref"))) is None:
                raise ValueError(f"its chapter {entry.get('idref')!r} is missing")
            if (part := beside(index, item.get("href", ""))) in encrypted:
                raise ArgumentError(f"{name} is encrypted. Use a copy without copy protection.")
            is_text = not item.get("media-type", "").startswith("image/")
            texts.append(page_text(package.read(part), name, reader) if is_text else "")
        return texts
