import os
import signal
import subprocess
import sys

import pytest
from remotes.pushing import MB, fetched, folder_only, last, named, noise, push

from tablevault import ArgumentError, FormatError
from tablevault.sharing.remote.objects import MissingObjectsError, list_files, new_index
from tablevault.sharing.remote.remote import Remote, open_place
from tablevault.store.places.place import TransientError


def test_objects_come_back_as_they_went_with_progress(remote, start, place, tmp_path):
    objects = named(b"", b"small", noise(MB - 1), noise(MB), noise(3 * MB, 1))
    sources, up, down = dict(objects), [], []
    for hash in list(objects)[::2]:
        sources[hash] = tmp_path / hash
        sources[hash].write_bytes(objects[hash])
    remote.commit(start, {}, sources, progress=lambda *seen: up.append(seen))
    remote.fetch(objects, tmp_path / "out", progress=lambda *seen: down.append(seen))
    assert {each.name: each.read_bytes() for each in (tmp_path / "out").iterdir()} == objects
    assert sorted(file.packed for file in list_files(place)) == [0, 0, 3]
    total = sum(map(len, objects.values()))
    for seen in (up, down):
        assert len(seen) > 2 and seen == sorted(seen) and seen[-1] == (total, total)
    before = remote.traffic
    remote.fetch(objects, tmp_path / "out")
    assert remote.traffic == before


def test_20000_small_objects_take_few_requests(bucket, tmp_path):
    objects = named(*(b"artifact %d" % n for n in range(20_000)))
    writer, reader = Remote(bucket.url), Remote(bucket.url)
    writer.commit(writer.start(create=True)[1], {}, objects)
    reader.fetch(objects, tmp_path)
    assert set(os.listdir(tmp_path)) == set(objects)
    assert writer.traffic.requests < 25 and reader.traffic.requests < 15


def test_only_what_is_wanted_is_fetched_and_only_what_is_new_is_sent(remote, start):
    objects = named(*(noise(10_000, n) for n in range(200)))
    position, hashes = push(remote, start, objects), list(objects)
    before = remote.traffic
    assert sorted(fetched(remote, [*hashes[:3], hashes[-1]])) == sorted([*hashes[:3], hashes[-1]])
    assert remote.traffic.received - before.received == 40_000
    assert remote.traffic.requests - before.requests == 3  # the listing, and two ranges
    remote.commit(position, {}, objects | named(b"new"))
    assert remote.traffic.sent - before.sent < 500


@folder_only
def test_what_new_entries_brought_is_fetched_with_no_listing(address, remote, start, monkeypatch):
    position = push(remote, start, named(b"old"))
    push(remote, position, new := named(b"new"))
    (reader := Remote(address)).read(position)
    with monkeypatch.context() as patch:
        patch.delattr("tablevault.sharing.remote.objects.list_files")
        assert fetched(reader, new) == new
    assert fetched(reader, named(b"old")) == named(b"old")


@folder_only
@pytest.mark.parametrize("size", [9, MB])
def test_a_source_that_does_not_match_its_name_is_not_sent(remote, start, place, size):
    with pytest.raises(FormatError, match="does not have the SHA-256"):
        remote.commit(start, {}, {"0" * 64: bytes(size)})
    assert list_files(place) == [] and last(remote) == start


@pytest.mark.parametrize("size", [9, MB])
@pytest.mark.parametrize("damage", ["flipped", "cut", "longer"])
def test_a_damaged_object_never_arrives(address, remote, start, place, tmp_path, size, damage):
    position = push(remote, start, bad := named(noise(size)))
    (file,) = list_files(place)
    push(remote, position, good := named(b"good"))
    data = place.get(file.key, file.size)
    place.put(file.key, {"flipped": data[:-1] + b"!", "cut": data[:-1], "longer": data + b"!"}[damage])
    with pytest.raises(MissingObjectsError, match="no sound copy of 1 object") as raised:
        Remote(address).fetch(bad | good, tmp_path / "out")
    assert min(bad) in str(raised.value) and os.listdir(tmp_path / "out") == list(good)


@folder_only
def test_a_sound_copy_is_found_behind_a_forged_one(remote, start, place):
    (hash,) = objects = named(b"true")
    push(remote, start, objects)
    place.put(f"objects/{hash}-{'0' * 32}", b"lies")
    for size in (4, 2**32 - 1):
        key, index = new_index({hash: size})
        place.put(key, index + b"lies")
    for name in (f"{'0' * 64}-9999.pack", f"{'0' * 64}-1.pack", "notes.txt"):
        place.put(f"objects/{name}", bytes(99))
    assert fetched(remote, objects) == objects
    remote.reclaim(last(remote), objects)
    assert fetched(remote, objects) == objects and place.size("objects/notes.txt") == 99


@folder_only
@pytest.mark.parametrize("name", ["../x", "/" + "a" * 63, "a" * 64 + "\n", "A" * 64, 7])
def test_only_a_hash_can_name_an_object(remote, tmp_path, name):
    with pytest.raises(ArgumentError, match="is a SHA-256"):
        remote.fetch([name], tmp_path / "out")
    assert os.listdir(tmp_path) == []


@folder_only
def test_a_damaged_cache_is_read_again(remote, start, tmp_path):
    push(remote, start, objects := named(b"a"))
    (kept,) = (tmp_path / "cache").iterdir()
    kept.write_bytes(b"")
    assert fetched(remote, objects) == objects


@pytest.mark.parametrize("size", [1000, MB])
@pytest.mark.parametrize(("fault", "sends"), [("drop", 2), ("lose reply", 1)])
def test_a_transfer_outlives_a_broken_connection(bucket, size, fault, sends):
    proxy, remote, objects = bucket.proxy(), Remote(bucket.url), named(noise(size))
    start = remote.start(create=True)[1]
    proxy.once(fault, "PUT", "/objects/")
    push(remote, start, objects)
    assert sum(method == "PUT" and "/objects/" in path for method, path in proxy.requests) == sends
    assert len(list_files(open_place(bucket.url))) == 1
    waiting = proxy.once("cut reply", "GET", "/objects/")
    assert fetched(remote, objects) == objects and not waiting


def test_after_an_outage_only_the_rest_is_sent(bucket):
    proxy, remote = bucket.proxy(), Remote(bucket.url)
    start, objects = remote.start(create=True)[1], named(noise(MB), b"small")
    proxy.fault = lambda method, path: "drop" if ".pack" in path else None
    with pytest.raises(TransientError, match="cannot reach"):
        push(remote, start, objects)
    proxy.fault = lambda method, path: None
    assert push(again := Remote(bucket.url), start, objects).number == 1
    assert again.traffic.sent < 1000 and fetched(again, objects) == objects


KILLED = """
import hashlib, os, signal, sys
from tablevault.sharing.remote.remote import Remote
objects = {hashlib.sha256(each).hexdigest(): each for each in (bytes(1 << 20), b"small" * 1000)}
remote = Remote(sys.argv[1])
def kill(done, total):
    if done == total:
        os.kill(os.getpid(), signal.SIGKILL)
remote.commit(remote.start()[1], {}, objects, progress=kill)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_after_a_kill_what_arrived_is_not_sent_again(address, remote, start):
    assert subprocess.run([sys.executable, "-c", KILLED, address]).returncode == -signal.SIGKILL
    assert last(remote) == start
    push(remote, start, objects := named(bytes(MB), b"small" * 1000))
    assert remote.traffic.sent < 1000 and fetched(remote, objects) == objects
