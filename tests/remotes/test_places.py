import os
import sys
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from object_store import KEY, SECRET
from remotes.pushing import MB, every_kind, folder_only, named, noise

from tablevault import ArgumentError, FormatError
from tablevault.sharing.remote.remote import Remote, open_place
from tablevault.store.places.place import Listed, Meter, RemoteError, Traffic


@every_kind
def test_files_are_written_read_listed_and_deleted(place):
    assert place.get("a/1", 9) is place.get_range("a/1", 0, 1) is place.size("a/1") is None
    assert place.listing() == []
    place.put("a/1", b"old")
    place.put("a/1", b"012345")
    assert place.put_if_absent("a/2", b"first") and not place.put_if_absent("a/2", b"second")
    assert not place.put_if_absent("a/1", b"second")
    place.put(odd := "ab/é %20+#[x]", b"")
    assert [place.get(key, 9) for key in ("a/1", "a/2", odd)] == [b"012345", b"first", b""]
    assert (place.get_range("a/1", 2, 4), place.get_range("a/1", 4, 9)) == (b"23", b"45")
    assert place.listing() == [Listed("a/1", 6), Listed("a/2", 5), Listed(odd, 0)]
    assert place.listing("a", after="a/1") == [Listed("a/2", 5)]
    with pytest.raises(FormatError, match="larger than the 5 bytes"):
        place.get("a/1", 5)
    for key in ("a/2", "a/2", odd):
        place.delete(key)
    assert place.listing() == [Listed("a/1", 6)]


@every_kind
def test_of_eight_that_create_one_key_one_wins(place):
    with ThreadPoolExecutor(8) as pool:
        for key in "abc":
            won = list(pool.map(place.put_if_absent, [key] * 8, [bytes([n]) for n in range(8)]))
            assert won.count(True) == 1 and place.get(key, 1) == bytes([won.index(True)])


def test_a_large_file_goes_up_and_down_without_being_held(place, tmp_path):
    (hash,) = named(content := noise(MB) * 48)
    (tmp_path / "in").write_bytes(content)
    place.listing()
    tracemalloc.start()
    try:
        place.put("big", tmp_path / "in")
        assert place.download("big", tmp_path / "out", len(content)) == hash
        assert tracemalloc.get_traced_memory()[1] < 32 * MB  # three parts of an upload, and a few blocks
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out").read_bytes() == content


def test_an_upload_that_is_stopped_leaves_no_file(place, tmp_path):
    def stop_late(done, total):
        if done > 10 * MB:
            raise KeyboardInterrupt

    (tmp_path / "in").write_bytes(bytes(21 * MB))
    with pytest.raises(KeyboardInterrupt):
        place.put("big", tmp_path / "in", Meter(21 * MB, stop_late))
    assert place.listing() == []


def test_the_requests_counted_are_those_that_the_server_saw(bucket, tmp_path):
    proxy, place = bucket.proxy(), open_place(bucket.url)
    (tmp_path / "in").write_bytes(bytes(21 * MB))
    place.put("big", tmp_path / "in")
    proxy.once(503, "PUT", "")
    place.put("a", b"12345")
    place.get("a", 5), place.get("b", 5), place.get_range("a", 1, 3), place.listing(), place.delete("a")
    assert place.traffic == Traffic(len(proxy.requests), 21 * MB + 10, 7)


@pytest.mark.parametrize("key", ["../x", "/x", "a/../../x", "a\\..\\x", "a//b", "", "a\0"])
@folder_only
def test_a_key_cannot_leave_the_place(place, tmp_path, key):
    with pytest.raises(ArgumentError, match="cannot be the name of a file"):
        place.put(key, b"x")
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
@folder_only
def test_links_and_pipes_in_a_folder_are_not_followed(place, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("mine")
    (root := tmp_path / "remote").mkdir()
    os.mkfifo(root / "pipe")
    for name in ("log", ".unfinished"):
        (root / name).symlink_to(outside)
    for use in (
        lambda: place.put("log/new", b""),
        lambda: place.get("log/mine", 9),
        lambda: place.delete("log/mine"),
        lambda: place.get("pipe", 9),
        place.discard_unfinished,
    ):
        with pytest.raises(FormatError, match=r"goes through a link|not an ordinary file"):
            use()
    assert place.listing() == [] and os.listdir(outside) == ["mine"]


def test_a_share_that_is_not_mounted_is_not_made(tmp_path):
    with pytest.raises(RemoteError, match=r"the folder .*share does not exist"):
        Remote(tmp_path / "share" / "remote").start(create=True)
    assert os.listdir(tmp_path) == []


def refusal(url, kind, message):
    with pytest.raises(kind, match=message) as raised:
        Remote(url).start(create=True)
    shown = "".join(traceback.format_exception(raised.value.with_traceback(None)))
    assert not any(each in shown for each in (KEY, SECRET, "hunter2"))


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_said_at_once(bucket, monkeypatch, name):
    proxy = bucket.proxy()
    monkeypatch.setenv(name, "hunter2")
    refusal(bucket.url, RemoteError, "was denied at 127.0.0.1:.* Check AWS_ACCESS_KEY_ID")
    with pytest.raises(RemoteError, match="was denied"):
        open_place(bucket.url).listing()
    assert len(proxy.requests) == 2


def test_a_missing_bucket_is_said(bucket):
    refusal("s3://absent/x", RemoteError, 'the bucket "absent" does not exist')
    place = open_place("s3://absent")
    for use in (place.listing, lambda: place.put("a", b"")):
        with pytest.raises(RemoteError, match="does not exist"):
            use()


def test_an_endpoint_that_does_not_answer_is_given_up_on():
    refusal("s3://vaults/x", RemoteError, "cannot reach s3://vaults/x at 127.0.0.1:")
    with pytest.raises(RemoteError):
        (place := open_place("s3://vaults")).get("a", 1)
    assert place.traffic.requests == 3


def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "obstore", None)
    refusal("s3://vaults/x", ArgumentError, r'pip install "\.\[remote\]"')
    assert Remote(tmp_path / "remote").start(create=True)[1].number == 0


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@vaults/x",
        "s3://me:a/hunter2@vaults/x",
        "s3://vaults/x?X-Amz-Signature=hunter2",
        "s3://me:hunter2/x",
        "s3://vaults/../hunter2",
        "ftp://me:hunter2@127.0.0.1/x",
    ],
)
def test_a_url_that_is_refused_is_not_shown(url):
    refusal(url, ArgumentError, r"://\.\.\.")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:99999"),
        ("AWS_ACCESS_KEY_ID", "hunter2\n"),
    ],
)
def test_a_malformed_setting_is_named_and_not_shown(monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(port=os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    refusal("s3://vaults/x", ArgumentError, name)
