"""Artifacts that go with a prompt."""

import base64
import hashlib

import pandas as pd
import pytest
from model_server import Error

from tablevault import ExecutionError

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
PDF = (
    b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
    b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj\ntrailer<</Root 1 0 R>>\n"
)
FILES = {"a.pdf": PDF, "b.png": PNG, "c.txt": "Grüße".encode()}
ASK = {"prompt": "What is it?", "files": "<<docs.artifact_name[self.key]>>", "nthreads": 1}


def ingest(lab, files):
    folder = lab.folder.parent / "files"
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    lab.tv.ingest("docs", folder)


def test_each_kind_of_file_is_sent_in_the_providers_format(both, provider):
    ingest(both, FILES)
    both.build(**ASK)
    pdf, png = base64.b64encode(PDF).decode(), base64.b64encode(PNG).decode()
    expected = {
        "openai": [
            {
                "type": "file",
                "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{pdf}"},
            },
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}},
        ],
        "anthropic": [
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": pdf}},
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
        ],
    }
    parts = [*expected[provider], {"type": "text", "text": '<file name="c.txt">\nGrüße\n</file>'}]
    contents = [request.body["messages"][0]["content"] for request in both.server.requests]
    assert contents == [[part, {"type": "text", "text": "What is it?"}] for part in parts]


@pytest.mark.parametrize("column", ["content", "record"])
def test_cells_of_bytes_are_sent_as_files(lab, column):
    files = {"scans/a.pdf": PDF, None: PNG, "c.html": b"<p>10<sup>3</sup>"}
    records = [{"bytes": data, "path": name} for name, data in files.items()]
    rows = pd.DataFrame({"id": [1, 2, 3], "content": list(files.values()), "record": records})
    lab.tv.ingest("docs", rows, primary_key="id")
    lab.build(**ASK | {"files": f"<<docs.{column}[self.key]>>"})
    pdf, png, page = (request.body["messages"][0]["content"][0] for request in lab.server.requests)
    assert pdf["file"]["filename"] == ("a.pdf" if column == "record" else "file.pdf")
    assert png["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert ("10^3" if column == "record" else "<sup>") in page["text"]
    assert "base64" not in str(lab.ledger()["detail"].tolist())


def test_a_path_beside_no_bytes_is_not_uploaded(lab, tmp_path):
    (private := tmp_path / "private.txt").write_text("private")
    lab.tv.ingest("docs", [{"id": 1, "image": {"bytes": None, "path": str(private)}}], primary_key="id")
    with pytest.raises(ExecutionError, match="is not an artifact"):
        lab.build(**ASK | {"files": "<<docs.image[self.key]>>"})
    assert not lab.server.requests


def test_gemini_gets_a_pdf_as_an_image_url(lab):
    ingest(lab, {"a.pdf": PDF})
    lab.build(**ASK, model="gemini/gemini-2.5-flash")
    url = f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"
    assert lab.server.requests[0].parts[0][1] == {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    "message",
    [
        "At least one of the image dimensions exceed max allowed size: 8000 pixels",
        "A maximum of 100 PDF pages may be provided.",
        "messages.0.content.0.image.source.base64.data: Image does not match the provided media type",
    ],
)
def test_anthropics_refusal_of_a_file_fails_only_its_row(lab, message):
    ingest(lab, {f"{n}.png": PNG + bytes([n]) for n in range(7)})
    lab.server.answer = lambda request: Error(400, message) if len(lab.server.requests) < 7 else None
    process = lab.build(**ASK, model="anthropic/claude-haiku-4-5", on_error="continue")
    assert (process.failed, process.computed) == (6, 1)


def test_a_file_is_recorded_by_name_size_and_hash(lab):
    ingest(lab, {"a.pdf": PDF})
    lab.build(**ASK)
    detail = lab.ledger()["detail"][0]
    part = detail["request"]["messages"][0]["content"][0]
    assert (part["name"], part["size"], part["sha256"]) == (
        "a.pdf",
        len(PDF),
        hashlib.sha256(PDF).hexdigest(),
    )
    assert "base64" not in str(detail) and str(lab.folder) not in str(detail)


def test_only_an_edited_file_is_sent_again(lab):
    ingest(lab, FILES)
    lab.build(**ASK)
    ingest(lab, {"c.txt": b"edited"})
    assert lab.build(**ASK).computed == 1
    assert "edited" in lab.prompts()[-1]


def test_files_may_be_lists_and_columns(lab):
    ingest(lab, FILES)
    lab.build(**ASK | {"files": [ASK["files"], "<<docs.artifact_name>>"]})
    assert [len(request.body["messages"][0]["content"]) for request in lab.server.requests] == [5, 5, 5]


def test_a_file_that_cannot_be_sent_fails_only_its_row(lab):
    ingest(lab, {"a.bin": bytes(range(256)), "b.txt": b"fine", "c.png": PNG + bytes(25_000_000)})
    process = lab.build(**ASK, model="anthropic/claude-haiku-4-5", on_error="continue")
    assert (process.failed, len(lab.server.requests)) == (2, 1)


def test_a_path_in_a_text_cell_is_not_uploaded(lab, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    lab.docs([str(tmp_path / "private.txt")])
    with pytest.raises(ExecutionError, match="is not an artifact"):
        lab.build(files="<<docs.text[self.key]>>")
    assert not lab.server.requests
