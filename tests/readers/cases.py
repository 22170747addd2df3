"""Documents with each feature that a reader must not lose: a name, the content, and the right text."""

from compressed_rtf import compress
from readers.samples import (
    docx,
    epub,
    form,
    math,
    msg,
    ods,
    ods_row,
    opendocument,
    paragraph,
    pdf,
    pptx,
    rtf,
    run,
    shape,
    stream,
    xlsx,
)

UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
POWER = "<p>10<sup>4</sup> seeds"
OPEN_UP = (
    '<style:style style:name="up"><style:text-properties style:text-position="super 58%"/></style:style>'
)

POWERS = [
    ("a.html", POWER),
    ("a.html", '<style>.c1{vertical-align:super}</style>10<span class="c0 c1">4</span> seeds'),
    ("a.html", '10<span style="vertical-align: super">4</span> seeds'),
    ("a.epub", epub(POWER)),
    ("a.docx", docx(paragraph(run("10") + run("4", UP) + run(" seeds")))),
    (
        "a.docx",
        docx(
            paragraph(run("10") + run("4", '<w:rStyle w:val="up"/>') + run(" seeds")),
            styles=f'<w:style w:styleId="up"><w:rPr>{UP}</w:rPr></w:style>',
        ),
    ),
    (
        "a.pptx",
        pptx(
            shape(
                '<a:p><a:r><a:t>10</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>4</a:t></a:r>'
                "<a:r><a:t> seeds</a:t></a:r></a:p>"
            )
        ),
    ),
    (
        "a.odt",
        opendocument('<text:p>10<text:span text:style-name="up">4</text:span> seeds</text:p>', OPEN_UP),
    ),
    ("a.rtf", rtf(r"10{\super 4} seeds")),
    ("a.rtf", rtf(r"10\super 4\nosupersub  seeds")),
    ("a.pdf", pdf("(10) Tj /F 8 Tf 4 Ts (4) Tj /F 12 Tf 0 Ts ( seeds) Tj")),
    ("a.eml", f"Content-Type: text/html\n\n{POWER}"),
    (
        "a.eml",
        "Content-Type: multipart/alternative; boundary=b\n\n--b\n\n104 seeds\n"
        f"--b\nContent-Type: text/html\n\n{POWER}\n--b--\n",
    ),
    ("a.msg", msg(x001A001F="IPM.Note", x1000001F="104 seeds", x1013001F=POWER)),
    ("a.msg", msg(x001A001F="IPM.Note", x10090102=compress(rtf(r"10{\super 4} seeds").encode()))),
]

INLINE = [
    ("a.html", "10<sup>-</sup><sup>6</sup> m<sup>2</sup>, 2<sup>n+1</sup>", "10^-6 m^2, 2^(n+1)"),
    ("a.html", "2<sup>2<sup>n</sup></sup>, 10<sup>4</sup>5, e<sup>x</sup>", "2^2^n, 10^(4)5, e^x"),
    ("a.html", "101<sub>2</sub>, log<sub>2</sub>8, 3<sup>1</sup>/<sub>2</sub>", "101_2, log_(2)8, 3 1/2"),
    ("a.html", "<del>10</del><ins>12</ins> or <s>5</s>4", "10 12 or 5 4"),
    ("a.html", "<p>1<sup>2<p>34", "1^2\n\n34"),
    (
        "a.docx",
        docx(paragraph(run("101") + run("2", DOWN) + run(" 5", "<w:strike/>") + run("4"))),
        "101_2 5 4",
    ),
    ("a.docx", docx(paragraph('<w:r><w:sym w:font="Symbol" w:char="F02D"/></w:r>' + run("5"))), "−5"),
    ("a.rtf", rtf(r"{\f2 -}5 {\f2 m}g"), "−5 μg"),
    ("a.pdf", pdf("(page 101) Tj /F 8 Tf -2 Ts (2) Tj"), "page 101_2"),
    ("a.pdf", pdf("(2.5 x 10) Tj /F 8 Tf 5 Ts (-12) Tj"), "2.5 x 10^-12"),
]


def _equation(content, before="", after=""):
    return docx(paragraph(f"{run(before)}<m:oMath>{content}</m:oMath>{run(after)}"))


_QUARTERS = math("f", num="3", den="4")
_MATHML = (
    "<math><semantics><mfrac><mn>3</mn><mn>4</mn></mfrac><annotation>3 over 4</annotation></semantics></math>"
)
_OBJECT = '<text:p>Add <draw:frame><draw:object href="./O"/></draw:frame></text:p>'
EQUATIONS = [
    ("a.docx", _equation(_QUARTERS), "3/4"),
    ("a.docx", _equation(_QUARTERS, "2", "5"), "2 3/4 5"),
    ("a.docx", _equation(f"<m:r><m:t>2</m:t></m:r>{_QUARTERS}<m:r><m:t>x</m:t></m:r>"), "2 3/4 x"),
    ("a.docx", _equation(math("f", num="a+b", den="2c")), "(a+b)/(2c)"),
    ("a.docx", _equation(math("f", num="1", den=_QUARTERS)), "1/(3/4)"),
    ("a.docx", _equation(math("sSup", e="x", sup="n+1")), "x^(n+1)"),
    ("a.docx", _equation(math("sSup", e=math("d", e="a+b"), sup="2")), "(a+b)^2"),
    ("a.docx", _equation(math("rad", e="2") + "<m:r><m:t>5</m:t></m:r>"), "√2 5"),
    ("a.docx", _equation(math("rad", deg="3", e="x+1")), "(x+1)^(1/3)"),
    (
        "a.docx",
        _equation(math("nary", naryPr='<m:chr m:val="∑"/>', sub="i=1", sup="n", e="i")),
        "∑_(i=1)^n i",
    ),
    ("a.docx", _equation(math("func", fName="sin", e="x")), "sin(x)"),
    ("a.pptx", pptx(shape(f"<a:p><a:m><m:oMath>{_QUARTERS}</m:oMath></a:m></a:p>")), "3/4"),
    ("a.html", f"Add 2{_MATHML} cups", "Add 2 3/4 cups"),
    (
        "a.html",
        "<math><msqrt><msup><mi>x</mi><mn>2</mn></msup><mo>+</mo><mn>1</mn></msqrt></math>",
        "√(x^2+1)",
    ),
    ("a.odt", opendocument(_OBJECT, **{"O/content.xml": _MATHML}), "Add 3/4"),
    ("a.rtf", rtf(r"{\mmath{\*\moMath{\mf{\mnum{\mr 3}}{\mden{\mr 4}}}}}"), "3/4"),
]


def _word_row(*cells):
    return (
        "<w:tr>"
        + "".join(f"<w:tc><w:tcPr>{how}</w:tcPr>{paragraph(text)}</w:tc>" for text, how in cells)
        + "</w:tr>"
    )


def _slide_row(*cells):
    cell = "<a:tc {}><a:txBody><a:p><a:r><a:t>{}</a:t></a:r></a:p></a:txBody></a:tc>"
    return "<a:tr>" + "".join(cell.format(how, text) for text, how in cells) + "</a:tr>"


_COVERED = "<table:covered-table-cell/>"
_TALL = (
    '<table:table-cell office:value-type="string" table:number-rows-spanned="2">'
    "<text:p>North</text:p></table:table-cell>"
)
_WIDE = '<table:table-cell table:number-columns-spanned="2"><text:p>All</text:p></table:table-cell>'
_TALL_ROWS = ods_row(_TALL, "Q1", "10") + ods_row(_COVERED, "Q2", "20")
TABLE = "North\tQ1\t10\nNorth\tQ2\t20\nAll\t\t30"
TABLES = [
    (
        "a.html",
        "<table><tr><td rowspan=2>North<td>Q1<td>10<tr><td>Q2<td>20<tr><td colspan=2>All<td>30</table>",
    ),
    (
        "a.docx",
        docx(
            "<w:tbl>"
            + _word_row(("North", '<w:vMerge w:val="restart"/>'), ("Q1", ""), ("10", ""))
            + _word_row(("", "<w:vMerge/>"), ("Q2", ""), ("20", ""))
            + _word_row(("All", '<w:gridSpan w:val="2"/>'), ("30", ""))
            + "</w:tbl>"
        ),
    ),
    (
        "a.pptx",
        pptx(
            "<a:tbl>"
            + _slide_row(("North", 'rowSpan="2"'), ("Q1", ""), ("10", ""))
            + _slide_row(("", 'vMerge="1"'), ("Q2", ""), ("20", ""))
            + _slide_row(("All", 'gridSpan="2"'), ("", 'hMerge="1"'), ("30", ""))
            + "</a:tbl>"
        ),
    ),
    ("a.odt", opendocument(f"<table:table>{_TALL_ROWS}{ods_row(_WIDE, _COVERED, '30')}</table:table>")),
    (
        "a.rtf",
        rtf(
            r"\trowd\clvmgf\cellx100\cellx200\cellx300\intbl North\cell Q1\cell 10\cell\row"
            r"\trowd\clvmrg\cellx100\cellx200\cellx300\intbl\cell Q2\cell 20\cell\row"
            r"\trowd\cellx200\cellx300\intbl All\cell 30\cell\row"
        ),
    ),
]
MORE_TABLES = [
    ("a.html", "<table><tr><td><td>Q1<tr><td>North<td>10</table>", "\tQ1\nNorth\t10"),
    ("a.html", "<table><tr><td>a<td rowspan=2>b<tr><td>c<tr><td>d<td>e</table>", "a\tb\nc\tb\nd\te"),
    ("a.html", "<table><tr><td rowspan=2 colspan=2>a<td>b<tr><td>c</table>", "a\t\tb\na\t\tc"),
    (
        "a.docx",
        docx(
            "<w:tbl>"
            + _word_row(("b", "")).replace("<w:tc>", '<w:trPr><w:gridBefore w:val="1"/></w:trPr><w:tc>')
            + "</w:tbl>"
        ),
        "\tb",
    ),
]


def _level(level, kind, text, more=""):
    return (
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/>'
        f'<w:lvlText w:val="{text}"/>{more}</w:lvl>'
    )


def item(text, level=0, key=1, more=""):
    return paragraph(text, f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{key}"/></w:numPr>{more}')


NUMBERING = (
    f'<w:abstractNum w:abstractNumId="0">{_level(0, "decimal", "%1.")}{_level(1, "lowerLetter", "%1(%2)")}'
    f"{_level(2, 'upperRoman', '%3.')}{_level(3, 'bullet', 'o')}</w:abstractNum>"
    '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num><w:num w:numId="2"><w:abstractNumId w:val="0"/>'
    '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>'
)
_HEADINGS = (
    '<w:style w:styleId="base"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
    '<w:style w:styleId="head"><w:basedOn w:val="base"/></w:style>'
)
_HEAD = '<w:pStyle w:val="head"/>'
_OPEN_LEVEL = 'text:level="1" style:num-format="1" style:num-suffix="."'
_OPEN_ITEM = "<text:list-item><text:p>{}</text:p></text:list-item>"
_SLIDE_ITEM = '<a:p><a:pPr><a:buAutoNum type="arabicPeriod"/></a:pPr><a:r><a:t>{}</a:t></a:r></a:p>'
CLAUSES = "1. Rent\n\n2. Repairs"
NUMBERS = [
    ("a.docx", docx(item("Rent") + item("Repairs"), numbering=NUMBERING), CLAUSES),
    (
        "a.docx",
        docx(paragraph("Rent", _HEAD) + paragraph("Repairs", _HEAD), numbering=NUMBERING, styles=_HEADINGS),
        CLAUSES,
    ),
    (
        "a.docx",
        docx(
            item("A")
            + item("B", 1)
            + item("C", 1)
            + item("D", 2)
            + item("E", 3)
            + item("", more="<w:rPr><w:del/></w:rPr>")
            + item("F")
            + item("G", 1)
            + item("H", key=2)
            + item("I", key=2)
            + item("J", key=0),
            numbering=NUMBERING,
        ),
        "1. A\n\n1(a) B\n\n1(b) C\n\nI. D\n\nE\n\n2. F\n\n2(a) G\n\n7. H\n\n8. I\n\nJ",
    ),
    (
        "a.html",
        "<ol><li>Rent<ol type=a start=2><li>Due</ol><li>Repairs<ul><li>Roof</ul></ol>",
        "1. Rent\n\nb. Due\n\n2. Repairs\n\nRoof",
    ),
    (
        "a.pptx",
        pptx(shape(_SLIDE_ITEM.format("Rent") + _SLIDE_ITEM.format("Repairs"))),
        "1. Rent\n2. Repairs",
    ),
    (
        "a.odt",
        opendocument(
            f'<text:list text:style-name="L">{_OPEN_ITEM.format("Rent")}</text:list>'
            f'<text:list text:style-name="L" text:continue-numbering="true">'
            f"{_OPEN_ITEM.format('Repairs')}</text:list>",
            f'<text:list-style style:name="L">'
            f"<text:list-level-style-number {_OPEN_LEVEL}/></text:list-style>",
        ),
        CLAUSES,
    ),
    (
        "a.odt",
        opendocument(
            "<text:h>Rent</text:h><text:h>Repairs</text:h>",
            f"<text:outline-style><text:outline-level-style {_OPEN_LEVEL}/></text:outline-style>",
        ),
        CLAUSES,
    ),
    ("a.rtf", rtf(r"{\listtext 1.\tab}Rent\par{\listtext 2.\tab}Repairs\par"), CLAUSES),
]

NOTE = "Pay 500[^1] now\n\n[^1]: Monthly"
NOTES = [
    (
        "a.docx",
        docx(
            paragraph(
                run("Pay 500")
                + f'<w:r><w:rPr>{UP}</w:rPr><w:footnoteReference w:id="7"/></w:r>'
                + run(" now")
            ),
            footnotes=f'<w:footnote w:id="2">{paragraph("Unused")}</w:footnote>'
            f'<w:footnote w:id="7">{paragraph("Monthly")}</w:footnote>',
        ),
    ),
    (
        "a.odt",
        opendocument(
            "<text:p>Pay 500<text:note><text:note-body><text:p>Monthly</text:p>"
            "</text:note-body></text:note> now</text:p>"
        ),
    ),
    ("a.rtf", rtf(r"Pay 500{\super\chftn{\*\footnote\pard\plain\chftn Monthly}} now")),
]

_BOX = "/FT/Btn/AP<</N<</Yes<<>>/Off<<>>>>>>"
_LETTERS = "<61> <0627> <62> <0644> <63> <0645> <64> <0634> <65> <0643> <66> <06440627> <67> <062A>"
_ARABIC = stream(f"1 begincodespacerange <00> <FF> endcodespacerange 7 beginbfchar {_LETTERS} endbfchar")
PDFS = [
    (
        "a.pdf",
        form(
            "/FT/Tx/T(f1)/TU(Name:)/V(Ann)",
            "/FT/Tx/T(Phone)",
            f"{_BOX}/T(Gift)/V/Yes/AS/Yes",
            f"{_BOX}/T(Rush)/V/Off/AS/Off",
            "/FT/Ch/Ff 131072/T(Land)/V(no)/Opt[[(no)(Norway)]]",
        ),
        "Order\n\nName: Ann\nGift: Yes\nLand: Norway",
    ),
    (
        "a.pdf",
        pdf(["Signed"], on_page="/Annots[<</Subtype/FreeText/Rect[0 0 9 9]/Contents(Ann)>>]"),
        "Signed\n\nAnn",
    ),
    ("a.pdf", pdf(["the har-", "vest"]), "the harvest"),
    ("a.pdf", pdf(["a long-term and long-", "term plan"]), "a long-term and long-term plan"),
    (
        "a.pdf",
        pdf(["the Anglo-", "Saxon state-of-the-", "art COVID-", "19"]),
        "the Anglo-Saxon state-of-the-art COVID-19",
    ),
    ("a.pdf", pdf(["gfedcba"], font="/ToUnicode 100 0 R", more=[_ARABIC]), "المشكلات"),
]

_POINTS = '<c:pt idx="0"><c:v>{}</c:v></c:pt><c:pt idx="1"><c:v>{}</c:v></c:pt>'
_CHART = (
    f"<c:ser><c:tx><c:v>Sales</c:v></c:tx><c:cat>{_POINTS.format('Q1', 'Q2')}</c:cat>"
    f"<c:val>{_POINTS.format(10, 20)}</c:val></c:ser>"
)
MAIL = (
    "Received: by a relay\nFrom: =?utf-8?q?Zo=C3=AB?= <zoe@example.org>\n"
    "To: ann@example.org,\n bob@example.org\n"
    "Subject: =?iso-8859-1?q?Caf=E9?=\n =?utf-8?b?IG1lbnU=?=\nContent-Type: multipart/mixed; boundary=m\n\n"
    "--m\nContent-Type: multipart/alternative; boundary=a\n\n--a\nContent-Type: text/plain; charset=koi8-r\n"
    "Content-Transfer-Encoding: quoted-printable\n\n=E4=C1, one=\n line\n"
    "--a\nContent-Type: text/html\n\n<p>Again\n--a--\n"
    "--m\nContent-Disposition: attachment; filename=menu.txt\n\nSoup\n"
    "--m\nContent-Type: message/rfc822\n\nSubject: Earlier\n\nHello\n--m--\n"
)
KINDS = [
    (
        "a.pptx",
        pptx(
            shape("Up a third")
            + shape("Results", "title")
            + shape("1", "sldNum")
            + '<c:chart r:id="chart"/>',
            f"<p:grpSp>{shape('Thanks')}</p:grpSp>",
            notes=shape("Pause here") + shape("1", "sldNum"),
            chart=_CHART,
        ),
        "Results\n\nUp a third\n\n\tQ1\tQ2\nSales\t10\t20\n\nNotes: Pause here\n\nThanks",
    ),
    (
        "a.eml",
        MAIL.replace("\n", "\r\n"),
        "From: Zoë <zoe@example.org>\nTo: ann@example.org, bob@example.org\nSubject: Café menu\n"
        "Attachments: menu.txt\n\nДа, one line\n\nSubject: Earlier\n\nHello",
    ),
    ("a.eml", "Subject: Café\n\nThé".encode("cp1252"), "Subject: Café\n\nThé"),
    ("a.msg", msg(x0037001F="Café", x1000001F="One\r\nTwo\r\n"), "Subject: Café\n\nOne\nTwo"),
    ("a.epub", epub("<h1>One</h1><p>First", "<p>Second"), "One\n\nFirst\n\nSecond"),
    (
        "a.odt",
        opendocument(
            "<text:tracked-changes><text:p>old</text:p></text:tracked-changes>"
            "<text:p>a<text:s text:c='2'/>b<text:tab/>c"
            "<office:annotation><text:p>why?</text:p></office:annotation><text:line-break/>d</text:p><text:p/><text:p>e</text:p>"
        ),
        "a  b\tc\nd\n\ne",
    ),
    (
        "a.rtf",
        rtf(
            r"Caf\'e9 {\f1 \'c4\'e0} {\f3 \'93\'fa} \u8364? \u-10179?\u-8704? \{x\}"
            r"{\deleted old}{\*\unknown no}"
            r"{\pict\bin2 }}}\par\par Two\line lines"
        ),
        "Café Да 日 € 😀 {x}\n\nTwo\nlines",
    ),
    (
        "a.xlsx",
        xlsx([["Item", "Cost"], [], ["Tea\nbags", 0.1 + 0.2], [None, 3]]),
        "Sheet1\nItem\tCost\nTea bags\t0.3\n\t3",
    ),
    ("a.ods", ods(_TALL_ROWS), "Sheet1\nNorth\tQ1\t10\nNorth\tQ2\t20"),
]

ALL = [
    (name, content)
    for name, content, *_ in (
        *POWERS,
        *INLINE,
        *EQUATIONS,
        *TABLES,
        *MORE_TABLES,
        *NUMBERS,
        *NOTES,
        *PDFS,
        *KINDS,
    )
]
