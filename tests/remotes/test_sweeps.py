import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from remotes.pushing import MB, every_byte, fetched, folder_only, last, named, noise, push

from tablevault import FormatError
from tablevault.sharing.remote.log import BehindError, Log
from tablevault.sharing.remote.objects import MissingObjectsError, list_files, new_index
from tablevault.sharing.remote.remote import Remote, Swept, open_place
from tablevault.store import system
from tablevault.store.places.folder import FolderPlace
from tablevault.store.places.place import Place

PRIVATE, OTHERS = named(b"Ada's address"), named(b"one", b"two")


class Killed(BaseException):
    pass


def before_next(monkeypatch, owner, name, action):
    """Run `action` just before the next call of a method."""
    method = getattr(owner, name)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(owner, name, method)
        action()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


def kill():
    raise Killed


def test_no_byte_of_an_erased_object_is_left(address, remote, start, place):
    erased = PRIVATE | named(b"Ada's scan" * MB)
    position = push(remote, start, OTHERS | erased)
    key, index = new_index({hash: len(each) for hash, each in PRIVATE.items()})
    place.put(key, index + b"Ada's address")  # as from a push that never committed
    swept = remote.reclaim(position, OTHERS)
    assert b"Ada" not in every_byte(place) and swept.deleted_files == 3 and swept.freed_bytes > 10 * MB
    assert fetched(Remote(address), OTHERS) == OTHERS
    assert [(each.position, each.payload) for each in remote.read(position)] == [(swept.position, None)]
    assert remote.reclaim(swept.position, OTHERS) == Swept(swept.position, 0, 0)


def test_a_push_that_an_erasure_overtook_can_repeat_it(address, remote, start, place, monkeypatch):
    def forget():
        other = Remote(address)
        other.reclaim(other.commit(start, {}), [])

    before_next(monkeypatch, Place, "add", forget)
    with pytest.raises(BehindError):
        remote.commit(start, {}, PRIVATE | OTHERS)
    remote.reclaim(last(remote), OTHERS)
    assert b"Ada" not in every_byte(place) and fetched(remote, OTHERS) == OTHERS


@folder_only
def test_erasing_removes_what_a_killed_upload_left(remote, start, tmp_path):
    (left := tmp_path / "remote" / ".unfinished" / "0123").write_bytes(b"Ada's address")
    remote.reclaim(start, [])
    assert list(left.parent.iterdir()) == []


@folder_only
def test_a_damaged_pack_that_may_hold_a_needed_object_stays_and_fails_the_sweep(remote, start, place):
    position = push(remote, start, PRIVATE | OTHERS)
    (file,) = list_files(place)
    place.put(file.key, place.get(file.key, 999) + b"!")
    position = push(remote, position, named(b"unused"))
    with pytest.raises(FormatError, match=f"{file.key} is damaged, so it may still hold what was deleted"):
        remote.reclaim(position, OTHERS)
    assert [each.key for each in list_files(place)] == [file.key]
    assert remote.reclaim(last(remote), []).deleted_files == 1


def test_reclaiming_keeps_just_what_is_needed_and_gathers_small_packs(remote, start, place, monkeypatch):
    monkeypatch.setattr("tablevault.sharing.remote.remote.MOST_DROPPED", 3)
    needed, position = OTHERS | named(noise(MB)), start
    for objects in (named(b"one", b"unused"), named(b"two"), named(noise(MB), b"unused" * MB), PRIVATE):
        position = push(remote, position, objects)
    swept = remote.reclaim(position, needed)
    assert b"unused" not in every_byte(place) and fetched(remote, needed) == needed
    assert sorted(file.packed for file in list_files(place)) == [0, 2]
    assert remote.reclaim(swept.position, needed) == Swept(swept.position, 0, 0)


def test_a_push_in_flight_sends_again_what_a_sweep_took(address, remote, start, monkeypatch):
    position = push(remote, start, old := named(b"relied on"))
    before_next(monkeypatch, Log, "append", lambda: Remote(address).reclaim(position, []))
    assert push(remote, position, old | OTHERS).number == 3
    assert fetched(remote, old | OTHERS) == old | OTHERS


def test_a_sweep_that_a_push_overtakes_deletes_nothing(address, remote, start, monkeypatch):
    position = push(remote, start, OTHERS)
    before_next(monkeypatch, Log, "append", lambda: Remote(address).commit(position, {}, OTHERS))
    with pytest.raises(BehindError):
        remote.reclaim(position, [])
    assert fetched(remote, OTHERS) == OTHERS


def test_no_push_relies_on_a_file_that_a_slow_sweep_will_delete(address, remote, start, monkeypatch):
    def meanwhile():
        other = Remote(address)
        position = other.commit(last(other), {})
        push(other, position, OTHERS)
        assert len(list_files(open_place(address))) == 2  # the doomed pack, and a new copy

    position = push(remote, start, OTHERS)
    before_next(monkeypatch, Place, "delete", meanwhile)
    assert remote.reclaim(position, []).deleted_files == 1
    assert last(remote).number == 4 and fetched(remote, OTHERS) == OTHERS


def test_a_fetch_follows_objects_that_a_sweep_moves(address, remote, start, monkeypatch):
    position = push(remote, start, OTHERS | PRIVATE)
    before_next(monkeypatch, Place, "get_range", lambda: Remote(address).reclaim(position, OTHERS))
    assert fetched(remote, OTHERS) == OTHERS and last(remote).number == 2


def test_the_next_sweep_finishes_one_that_was_killed(remote, start, place, monkeypatch):
    position = push(remote, start, OTHERS | PRIVATE)
    before_next(monkeypatch, Place, "delete", kill)
    with pytest.raises(Killed):
        remote.reclaim(position, OTHERS)
    assert b"Ada" in every_byte(place)
    remote.reclaim(push(remote, position, later := named(b"later")), OTHERS | PRIVATE | later)
    assert b"Ada" not in every_byte(place) and fetched(remote, OTHERS) == OTHERS


def test_a_kill_before_any_request_leaves_the_remote_whole(tmp_path, monkeypatch):
    def work(remote):
        remote.start(create=True)
        position = push(remote, last(remote), OTHERS | PRIVATE | named(b"unused"))
        remote.reclaim(remote.reclaim(position, OTHERS | named(b"unused")).position, OTHERS)

    monkeypatch.setattr(system, "sync", lambda paths: None)  # only a power cut needs it, and it is slow
    request = FolderPlace._request
    for step in itertools.count():
        remote = Remote(tmp_path / str(step))
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(
                FolderPlace,
                "_request",
                lambda self, step=step: kill() if self.traffic.requests >= step else request(self),
            )
            work(remote)
            break
        remote.start(create=True)
        if last(remote).number:
            assert fetched(remote, OTHERS) == OTHERS
        work(remote)
        left = every_byte(FolderPlace(tmp_path / str(step)))
        assert b"Ada" not in left and b"unused" not in left and fetched(remote, OTHERS) == OTHERS
    assert step > 25


def test_writers_and_sweepers_at_once_never_lose_what_the_last_entry_names(address, start):
    contents = [b"object %d" % n for n in range(6)]

    def work(seed):
        remote, choose = Remote(address), random.Random(seed)
        for _ in range(3):
            push(remote, start, named(*choose.sample(contents, 3)))
            entries = list(remote.read(start))
            needed = [each.payload["objects"] for each in entries if each.payload][-1]
            with suppress(BehindError):
                position = remote.reclaim(entries[-1].position, needed).position
                try:
                    assert set(fetched(remote, needed)) == set(needed)
                except MissingObjectsError:
                    assert any(each.payload for each in remote.read(position))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    pushes = [each.payload["objects"] for each in Remote(address).read(start) if each.payload]
    assert len(pushes) == 12 and set(fetched(Remote(address), pushes[-1])) == set(pushes[-1])
