"""Small model-written documents of each kind, built from their markup."""

import io
import struct
import zipfile

import xlsxwriter

_OFFICE = "http://schemas.openxmlformats.org"
_NAMESPACES = (
    f'xmlns:w="{_OFFICE}/wordprocessingml/2006/main" xmlns:m="{_OFFICE}/officeDocument/2006/math" '
    f'xmlns:a="{_OFFICE}/drawingml/2006/main" xmlns:p="{_OFFICE}/presentationml/2006/main" '
    f'xmlns:c="{_OFFICE}/drawingml/2006/chart" xmlns:r="{_OFFICE}/officeDocument/2006/relationships"'
)
_OPEN_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "text", "table", "style", "draw")
)


def archive(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in parts.items():
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def pdf(*pages, trailer="", catalog="", on_page="", font="", more=()):
    """A page is a list of lines, or its text operators. `more` are objects, numbered from 100."""
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for lines in pages:
        shown = lines if isinstance(lines, str) else " ".join(f"({line}) Tj T*" for line in lines)
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents {len(objects) + 2} 0 R{on_page}"
            f"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica{font}>>>>>>>>",
            stream(f"BT /F 12 Tf 14 TL 50 700 Td {shown} ET"),
        ]
    numbered = [*enumerate(objects, 1), *enumerate(more, 100)]
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in numbered)
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF\n"


def stream(content):
    return f"<</Length {len(content)}>>\nstream\n{content}\nendstream"


def form(*fields):
    listed = " ".join(f"{100 + number} 0 R" for number in range(len(fields)))
    widgets = [f"<</Type/Annot/Subtype/Widget/Rect[0 0 9 9]{field}>>" for field in fields]
    return pdf(
        ["Order"], catalog=f"/AcroForm<</Fields[{listed}]>>", on_page=f"/Annots[{listed}]", more=widgets
    )


def docx(body, **parts):
    parts["document"] = f"<w:body>{body}</w:body>"
    return archive({f"word/{n}.xml": f"<w:{n} {_NAMESPACES}>{xml}</w:{n}>" for n, xml in parts.items()})


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(content, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{content if content.startswith('<') else run(content)}</w:p>"


def math(tag, **parts):
    inner = (
        f"<m:{n}>{x if x.startswith('<') else f'<m:r><m:t>{x}</m:t></m:r>'}</m:{n}>" for n, x in parts.items()
    )
    return f"<m:{tag}>{''.join(inner)}</m:{tag}>"


def _links(**targets):
    links = (
        f'<Relationship Id="{n}" Type="x/{n.rstrip("0123456789")}" Target="{t}"/>' for n, t in targets.items()
    )
    return f"<Relationships>{''.join(links)}</Relationships>"


def shape(paragraphs, role="body"):
    paragraphs = (
        paragraphs if paragraphs.startswith("<") else f"<a:p><a:r><a:t>{paragraphs}</a:t></a:r></a:p>"
    )
    properties = f'<p:nvSpPr><p:nvPr><p:ph type="{role}"/></p:nvPr></p:nvSpPr>'
    return f"<p:sp>{properties}<p:txBody>{paragraphs}</p:txBody></p:sp>"


def pptx(*slides, notes="", chart=""):
    """The slides are stored in reverse, as after moving them. The first has the notes and the chart."""

    def page(shapes):
        return f"<p:sld {_NAMESPACES}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>"

    numbers = range(len(slides), 0, -1)
    listed = "".join(f'<p:sldId id="{255 + n}" r:id="slide{n}"/>' for n in numbers)
    order = f"<p:sldIdLst>{listed}</p:sldIdLst>"
    return archive(
        {
            "ppt/presentation.xml": f"<p:presentation {_NAMESPACES}>{order}</p:presentation>",
            "ppt/_rels/presentation.xml.rels": _links(**{f"slide{n}": f"slides/{n}.xml" for n in numbers}),
            **{f"ppt/slides/{n}.xml": page(shapes) for n, shapes in zip(numbers, slides, strict=True)},
            f"ppt/slides/_rels/{len(slides)}.xml.rels": _links(
                notesSlide="../notes.xml", chart="/ppt/chart.xml"
            ),
            "ppt/notes.xml": page(notes),
            "ppt/chart.xml": f"<c:chartSpace {_NAMESPACES}><c:chart>{chart}</c:chart></c:chartSpace>",
        }
    )


def opendocument(body, styles="", kind="text", **parts):
    content = (
        f"<office:document-content {_OPEN_NAMESPACES}>"
        f"<office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document-content>"
    )
    kind = f"application/vnd.oasis.opendocument.{kind}"
    return archive(
        {"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content, **parts}
    )


def ods(rows):
    return opendocument(f'<table:table table:name="Sheet1">{rows}</table:table>', kind="spreadsheet")


def ods_row(*cells):
    def cell(text):
        plain = f'<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>'
        return text if text.startswith("<") else plain

    return f"<table:table-row>{''.join(map(cell, cells))}</table:table-row>"


def epub(*chapters, **parts):
    numbers = range(len(chapters), 0, -1)
    items = "".join(f'<item id="c{n}" href="part%20{n}.xhtml"/>' for n in sorted(numbers))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    return archive(
        {
            "META-INF/container.xml": '<container><rootfile full-path="book/all.opf"/></container>',
            "book/all.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
            **{f"book/part {n}.xhtml": text for n, text in zip(numbers, chapters, strict=True)},
            **parts,
        }
    )


def rtf(body):
    fonts = r"{\fonttbl{\f0 Times;}{\f1\fcharset204 Arial;}{\f2\fcharset2 Symbol;}{\f3\fcharset128 Mincho;}}"
    return r"{\rtf1\ansi\ansicpg1252\deff0" + fonts + r"{\info{\author Nobody}}" + body + "}"


def xlsx(rows, merges=(), **cells):
    data = io.BytesIO()
    with xlsxwriter.Workbook(data) as book:
        sheet = book.add_worksheet()
        for cell_range in merges:
            sheet.merge_range(cell_range, "")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        for address, value in cells.items():
            sheet.write(address, value)
    return data.getvalue()


def xlsb(rows, merge):
    """A binary workbook of short texts. `merge` is its first and last row, then first and last column."""

    def record(kind, *fields):
        body = b"".join(
            struct.pack("<I", len(field)) + field.encode("utf-16-le")
            if isinstance(field, str)
            else struct.pack("<I", field)
            for field in fields
        )
        return bytes([kind, len(body)] if kind < 128 else [kind, 1, len(body)]) + body

    sheet = record(0x81) + record(0x94, 0, len(rows) - 1, 0, len(rows[0]) - 1) + record(0x91)
    for number, row in enumerate(rows):
        sheet += record(0, number, 0, 0, 0, 0)
        sheet += b"".join(record(6, at, 0, text) for at, text in enumerate(row) if text)
    sheet += record(0x92) + record(0xB1, 1) + record(0xB0, *merge) + record(0xB2) + record(0x82)
    link = '<Relationship Id="r1" Type="worksheet" Target="worksheets/sheet1.bin"/>'
    return archive(
        {
            "xl/workbook.bin": record(0x9C, 0, 1, "r1", "Sheet1") + record(0x90) + record(0x84),
            "xl/_rels/workbook.bin.rels": f"<Relationships>{link}</Relationships>",
            "xl/worksheets/sheet1.bin": sheet,
        }
    )


def msg(**streams):
    """An Outlook message with these properties, by their tags, as a compound file of 512-byte sectors."""

    def words(*numbers):
        return b"".join(number.to_bytes(4, "little", signed=True) for number in numbers)

    def entry(name, kind, right, child, start, size):
        label = (name + "\0").encode("utf-16-le")
        head = label.ljust(64, b"\0") + bytes([len(label), 0, kind, 1]) + words(-1, right, child)
        return head.ljust(116, b"\0") + words(start, size, 0)

    tags = {int(tag[1:], 16): value for tag, value in streams.items()}
    values = {
        tag: value.encode("utf-16-le") if isinstance(value, str) else value for tag, value in tags.items()
    }
    table = bytes(32) + b"".join(words(tag, 6, len(value), 0) for tag, value in values.items())
    files = {"__properties_version1.0": table, **{f"__substg1.0_{tag:08X}": v for tag, v in values.items()}}
    small, chain, entries = b"", [], []
    for number, (name, content) in enumerate(files.items(), 1):
        entries.append(
            entry(name, 2, number + 1 if number < len(files) else -1, -1, len(chain), len(content))
        )
        count = -(-len(content) // 64)
        chain += [*range(len(chain) + 1, len(chain) + count), -2]
        small += content.ljust(count * 64, b"\0")
    # The sectors: their own table, the small streams' table, two of the directory, and four of small streams.
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16) + b"\x3e\0\3\0\xfe\xff\x09\0\6\0" + bytes(10)
    header += words(1, 2, 0, 4096, 1, 1, -2, 0, 0)
    tables = [header, words(-3, -2, 3, -2, 5, 6, 7, -2), words(*chain)]
    directory = entry("Root Entry", 5, -1, 1, 4, 2048) + b"".join(entries)
    return (
        b"".join(each.ljust(512, b"\xff") for each in tables)
        + directory.ljust(1024, b"\0")
        + small.ljust(2048, b"\0")
    )
