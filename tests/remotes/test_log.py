import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from remotes.pushing import every_kind, fetched, folder_only, last, named, push

from tablevault import ArgumentError, FormatError, NotFoundError
from tablevault.sharing.remote.log import BehindError, LogEntry, ReplacedError
from tablevault.sharing.remote.remote import Remote, open_place
from tablevault.store.places.place import RemoteError, TransientError

FIRST, SECOND = "log/000000000001.json", "log/000000000002.json"


def history(remote, position, count):
    return [position := remote.commit(position, {"n": n}) for n in range(count)]


def test_entries_are_read_in_order_and_a_writer_that_is_behind_is_told(address, remote, start):
    one, two = history(remote, start, 2)
    other = Remote(address)
    assert other.start() == remote.start(create=True)
    assert list(other.read(start)) == [LogEntry(one, {"n": 0}), LogEntry(two, {"n": 1})]
    with pytest.raises(BehindError):
        other.commit(one, {})
    assert last(other, one) == two


def test_finding_nothing_new_takes_two_requests(address, remote, start):
    for position in (start, None):
        position = position or history(remote, start, 12)[-1]
        other = Remote(address)
        assert list(other.read(position)) == [] and other.traffic.requests == 2


@every_kind
def test_eight_writers_at_once_make_one_remote_and_all_land(address):
    def write(number):
        remote = Remote(address)
        id, position = remote.start(create=True)
        push(remote, position, named(b"shared", b"%d" % number))
        return id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(8)))) == 1
    entries = list((remote := Remote(address)).read(remote.start()[1]))
    hashes = {each for entry in entries for each in entry.payload["objects"]}
    assert len(entries) == 8
    assert fetched(remote, hashes) == named(b"shared", *(b"%d" % n for n in range(8)))


def test_only_an_empty_place_becomes_a_remote(place, remote):
    with pytest.raises(NotFoundError, match="there is no remote at"):
        remote.start()
    place.put("notes.txt", b"mine")
    with pytest.raises(ArgumentError, match="has other files and is not a remote"):
        remote.start(create=True)
    assert len(place.listing()) == 1


@pytest.mark.parametrize("change", ["cut short", "rewritten", "replaced"])
def test_a_remote_that_is_not_the_one_last_read_is_noticed(place, remote, start, change):
    one, two = history(remote, start, 2)
    place.delete(SECOND)
    if change == "rewritten":
        remote.commit(one, {"n": 1})
    if change == "replaced":
        for each in place.listing():
            place.delete(each.key)
        history(remote, remote.start(create=True)[1], 2)
    for use in (lambda: remote.read(two), lambda: remote.commit(two, {}), lambda: remote.reclaim(two, [])):
        with pytest.raises(ReplacedError, match="replaced or cut short"):
            use()


def test_a_gap_is_reported_and_never_filled(place, remote, start):
    history(remote, start, 2)
    place.delete(FIRST)
    with pytest.raises(FormatError, match="it is missing, and later entries are there"):
        list(remote.read(start))
    with pytest.raises(BehindError):
        remote.commit(start, {})


def test_a_newer_format_is_refused(place, remote, start):
    place.put(FIRST, b'{"format": 2}')
    with pytest.raises(FormatError, match=r"remote format 2.*upgrade"):
        list(remote.read(start))
    place.put("tablevault-remote.json", b'{"format": 2}')
    for use in (remote.start, lambda: remote.read(start)):
        with pytest.raises(FormatError, match=r"remote format 2.*upgrade"):
            use()


@folder_only
@pytest.mark.parametrize(
    "change",
    [
        {"payload": {"n": 7}},
        {"payload": {"name": "Ada"}},
        {"number": 5},
        {"drop": ["../x"]},
        {"last_sweep": {"number": -1, "hash": "0" * 64}},
        pytest.param(b"\xff", id="not text"),
        pytest.param(b'{"x":' + b"[" * 100_000, id="deep"),
        pytest.param(b" " * (2 << 20), id="huge"),
    ],
)
def test_an_altered_entry_is_refused(place, remote, start, change):
    history(remote, start, 2)
    if isinstance(change, dict):
        change = json.dumps(json.loads(place.get(FIRST, 999)) | change).encode()
    place.put(FIRST, change)
    with pytest.raises(FormatError, match=r"is damaged|is larger"):
        list(remote.read(start))


@folder_only
def test_a_huge_entry_number_costs_nothing(place, remote, start):
    place.put("log/999999999999.json", b"{}")
    with pytest.raises(FormatError, match="it is missing"):
        list(remote.read(start))
    assert remote.traffic.requests < 50


@folder_only
@pytest.mark.parametrize("payload", [{"by": "ada"}, {"Ada L": 1}, {"a": [{"b": "x"}]}, {"a": b"x"}, [1]])
def test_a_payload_cannot_hold_text(remote, start, payload):
    with pytest.raises(ArgumentError, match="put text in an object"):
        remote.commit(start, payload)
    assert last(remote) == start


def test_a_store_that_ignores_put_if_absent_is_refused(bucket):
    start = Remote(f"{bucket.url}/old").start(create=True)[1]
    bucket.proxy().fault = lambda method, path: "ignore condition"
    with pytest.raises(RemoteError, match="ignores put-if-absent"):
        Remote(f"{bucket.url}/new").start(create=True)
    with pytest.raises(RemoteError, match="ignores put-if-absent"):
        Remote(f"{bucket.url}/old").commit(start, {}, named(b"x"))
    keys = [each.key for each in open_place(bucket.url).listing()]
    assert keys == ["new/probe", "old/probe", "old/tablevault-remote.json"]


@pytest.mark.parametrize("fault", ["drop", "lose reply", 409, 503])
def test_a_commit_lands_once_whatever_became_of_its_request(bucket, fault):
    proxy, remote = bucket.proxy(), Remote(bucket.url)
    start = remote.start(create=True)[1]
    waiting = proxy.once(fault, "PUT", "/log/")
    position = remote.commit(start, {"n": 1})
    assert not waiting and list(remote.read(start)) == [LogEntry(position, {"n": 1})]


def test_an_equal_entry_of_another_writer_is_not_taken_for_ours(bucket):
    other = Remote(bucket.url)
    start = other.start(create=True)[1]
    proxy, theirs = bucket.proxy(), []

    def overtake(method, path):
        if method == "PUT" and "/log/" in path and not theirs:
            theirs.append(other.commit(start, {"n": 1}))
            return "drop"

    proxy.fault = overtake
    with pytest.raises(BehindError):
        Remote(bucket.url).commit(start, {"n": 1})
    assert [entry.position for entry in other.read(start)] == theirs


def test_a_commit_whose_end_is_unknown_says_so(bucket):
    proxy, remote = bucket.proxy(), Remote(bucket.url)
    start = remote.start(create=True)[1]
    proxy.fault = lambda method, path: "lose reply" if FIRST in path else None
    with pytest.raises(TransientError, match="may or may not have been written"):
        remote.commit(start, {})
    proxy.fault = lambda method, path: None
    assert last(remote).number == 1


@pytest.mark.parametrize("inside", [".unfinished/team", FIRST, "objects"])
def test_a_remote_cannot_be_made_among_anothers_files(address, place, remote, start, inside):
    before = place.listing()
    with pytest.raises(ArgumentError, match=re.escape(f"among the files of the remote {address},")):
        Remote(f"{address}/{inside}").start(create=True)
    assert place.listing() == before


def test_a_remote_elsewhere_inside_another_harms_neither(address, remote, start):
    inner = Remote(f"{address}/team")
    first = inner.start(create=True)[1]
    ours, theirs = named(b"outer"), named(b"inner")
    inner_end, end = inner.commit(first, {}, theirs), remote.commit(start, {}, ours)
    end = remote.reclaim(end, ours).position
    assert inner.reclaim(inner_end, []).deleted_files == 1
    inner_end = inner.commit(last(inner), {}, theirs)
    assert remote.reclaim(end, []).deleted_files == 1
    assert inner.commit(inner_end, {}).number == 4 and fetched(inner, theirs) == theirs
