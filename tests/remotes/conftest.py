import errno
import os

import pytest
from object_store import free_port, point_at

from tablevault.sharing.remote.remote import Remote, open_place
from tablevault.store.places import place as places


@pytest.fixture(autouse=True)
def no_waits_and_no_cloud(monkeypatch):
    monkeypatch.setattr(places, "PAUSES", (0,) * len(places.PAUSES))
    point_at(monkeypatch, free_port())


@pytest.fixture(params=["folder", "s3"])
def address(request, tmp_path, monkeypatch):
    if request.param == "s3":
        return request.getfixturevalue("bucket").url
    if request.param == "no links":

        def refuse(source, target):
            raise OSError(errno.EPERM, "Operation not permitted")

        monkeypatch.setattr(os, "link", refuse)
    return str(tmp_path / "remote")


@pytest.fixture
def place(address):
    return open_place(address)


@pytest.fixture
def remote(address, tmp_path):
    return Remote(address, cache=tmp_path / "cache")


@pytest.fixture
def start(remote):
    return remote.start(create=True)[1]
