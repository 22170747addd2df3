import json
import os

import pytest
from support import write_docs

from tablevault import ArgumentError, NotFoundError, StorageError, call
from tablevault.reads.export.output import result_writer
from tablevault.sharing.remote.remote import open_place
from tablevault.store.places.bucket import download_files, files_in, local_copy, upload_files
from tablevault.store.places.place import Listed, RemoteError

NAMES = ["a.csv", "b é%41#.txt", "in/c.csv", "in/deep/d.csv"]


def contents(folder):
    return {key: path.read_bytes() for key, path in files_in(folder).items()}


def at(url):
    with local_copy(url) as folder:
        return contents(folder)


def test_a_file_a_folder_and_a_pattern_are_copied(bucket, tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    url = f"{bucket.url}/docs"
    upload_files(open_place(url), files_in(tmp_path))
    upload_files(open_place(bucket.url), {"docs2.csv": tmp_path / "a.csv"})
    with local_copy(f"{url}/{NAMES[1]}") as file:
        assert (file.name, file.read_bytes()) == (NAMES[1], NAMES[1].encode())
    assert not file.exists()
    assert at(url) == at(f"{url}/") == contents(tmp_path)
    assert list(at(f"{url}/*.csv")) == ["a.csv"]
    assert list(at(f"{url}/in/**/*.csv")) == ["c.csv", "deep/d.csv"]
    with local_copy(url, patterns=["c.*", "*.pdf"]) as folder:
        assert (folder.name, list(contents(folder))) == ("docs", ["in/c.csv"])
    for absent in ("x.csv", "*.pdf"):
        with pytest.raises(NotFoundError, match="there is no file to read"):
            at(f"{url}/{absent}")
    with pytest.raises(RemoteError, match='the bucket "absent" does not exist'):
        at("s3://absent/x.csv")


def test_a_listed_name_cannot_leave_the_copy(tmp_path):
    with pytest.raises(RemoteError, match="cannot be a path"):
        download_files(open_place(tmp_path / "remote"), [Listed("../x", 1)], tmp_path / "copy")
    assert os.listdir(tmp_path) == []


@pytest.fixture
def files(tv):
    def save(text, folder):
        with open(f"{folder}/{text[-1]}.txt", "w") as file:
            file.write(text)
        return f"{text[-1]}.txt"

    write_docs(tv, 2)
    recipe = call(save, text="<<docs.text[self.key]>>", folder="~artifact_folder~")
    tv.build("files", rows="docs", columns={"file": recipe.options(dtypes={"file": "artifact_string"})})
    return tv


def test_an_export_to_a_bucket_is_the_one_to_a_folder(files, bucket, tmp_path):
    for name, options in [
        ("t.csv", {}),
        ("u.csv", {}),
        ("u.csv", {"where": "id = 0", "provenance": False}),
        ("t.prov.json", {}),
        ("set", {"format": "huggingface"}),
        ("set", {"format": "huggingface", "columns": "id"}),
    ]:
        paths = files.export("files", tmp_path / "out" / name, **options)
        urls = files.export("files", f"{bucket.url}/{name}", **options)
        assert urls == [f"{bucket.url}/{each.relative_to(tmp_path / 'out').as_posix()}" for each in paths]
    there, here = at(bucket.url), contents(tmp_path / "out")
    assert there.keys() == here.keys() and there["t.csv"] == here["t.csv"]
    listed = json.loads(there["t.csv.provenance.json"])["files"]
    assert len(listed) == 3 and all(there[key] == here[key] for key in listed)


def test_a_query_is_written_to_a_bucket(tv, bucket):
    write = result_writer(url := f"{bucket.url}/r.csv", tv.path, None, False)
    assert write(tv.sql("select 1 as n")) == [url] and at(bucket.url) == {"r.csv": b"n\r\n1\r\n"}


def test_an_export_keeps_what_no_export_wrote(files, bucket):
    open_place(bucket.url).put("t.csv.artifacts/mine.txt", b"mine")
    with pytest.raises(ArgumentError, match=f"{bucket.url}/t.csv.artifacts/mine.txt is in the way"):
        files.export("files", f"{bucket.url}/t.csv")
    for url, message in [("/", "is not a file"), ("/t", "does not tell the format"), ("/t.csv?s", "a login")]:
        with pytest.raises(ArgumentError, match=message):
            files.export("files", bucket.url + url)
    assert at(bucket.url) == {"t.csv.artifacts/mine.txt": b"mine"}


def test_a_failed_export_leaves_no_data_beside_the_wrong_provenance(files, bucket):
    proxy, url = bucket.proxy(), f"{bucket.url}/t.csv"
    files.export("files", url, columns="id")
    proxy.fault = lambda method, path: "drop" if method == "PUT" and "1.txt" in path else None
    with pytest.raises(StorageError, match="cannot reach"):
        files.export("files", url)
    assert "t.csv" not in at(bucket.url)
    proxy.fault = lambda method, path: None
    files.export("files", url)
    assert len(at(bucket.url)) == 4
