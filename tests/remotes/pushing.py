"""What the tests of remotes share."""

import hashlib
import random
import tempfile
from pathlib import Path

import pytest

from tablevault.sharing.remote.log import BehindError

every_kind = pytest.mark.parametrize("address", ["folder", "no links", "s3"], indirect=True)
folder_only = pytest.mark.parametrize("address", ["folder"], indirect=True)
MB = 1 << 20


def named(*contents):
    return {hashlib.sha256(each).hexdigest(): each for each in contents}


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def last(remote, after=None):
    after = after or remote.start()[1]
    return [after, *(entry.position for entry in remote.read(after))][-1]


def push(remote, after, objects):
    """Commit an entry that names `objects`, catching up as often as it takes."""
    while True:
        try:
            return remote.commit(after, {"objects": list(objects)}, objects)
        except BehindError:
            after = last(remote, after)


def fetched(remote, hashes):
    with tempfile.TemporaryDirectory() as folder:
        remote.fetch(hashes, Path(folder))
        return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


def every_byte(place):
    return b"".join(place.get(each.key, each.size) for each in place.listing())
