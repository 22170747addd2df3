"""Pushes at once, broken connections, and remotes that cannot be trusted."""

import json
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from guarantees.faults import SOAK
from sharing.team import add, column, exchange, label, open_vault, said, shared_state, stale, start
from support import cells, module

from tablevault import ArtifactError, FormatError, NotFoundError, StorageError, TableVault, TableVaultError
from tablevault.sharing.remote.objects import hash_of
from tablevault.sharing.remote.remote import Remote


def test_eight_pushes_at_once_all_land(tv, tmp_path, anywhere):
    add(tv, {0: "first"})
    tv.push(anywhere)
    team = [open_vault(tmp_path, f"member{number}") for number in range(1, 9)]
    for number, vault in enumerate(team, 1):
        vault.pull(anywhere)
        add(vault, {number: vault.author})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(TableVault.push, team))
    tv.pull()
    assert sorted(column(tv, "docs", "text")) == list(range(9)) and tv.verify() == []


@pytest.mark.parametrize("seed", range(20 if SOAK else 2))
def test_three_vaults_converge_after_random_work(tv, bob, carol, remote, seed):
    dice, team = random.Random(seed), [tv, bob, carol]
    start(tv)
    tv.push(remote)
    for vault in (bob, carol):
        vault.pull(remote)

    def correct(vault, step, table, name):
        vault.correct(table, dice.choice(cells(vault, table)["id"]), name, f"fix {step}")

    actions = [
        lambda vault, step: add(vault, {10 + step: f"row {step}"}),
        lambda vault, step: add(vault, {dice.choice([1, 2]): f"edit {step}"}, mode="upsert"),
        lambda vault, step: correct(vault, step, "labels", "label"),
        lambda vault, step: correct(vault, step, "docs", "text"),
        lambda vault, step: vault.withdraw_correction("labels", 1, "label"),
        lambda vault, step: label(vault, version=dice.choice(["base", "other"])),
        lambda vault, step: vault.refresh(),
        lambda vault, step: module(vault, f"X = {step}", "notes"),
        lambda vault, step: vault.delete_instance(
            "labels", dice.choice(vault.get_table_instances("labels") or ["no"])
        ),
        lambda vault, step: (
            vault.delete_table("labels") if dice.random() < 0.4 else vault.gc(unused_calls=True)
        ),
        lambda vault, step: vault.forget("docs", [10 + dice.randrange(step + 1)]),
    ]
    for step in range(24):
        vault = dice.choice(team)
        with suppress(NotFoundError):
            dice.choice(actions)(vault, step)
        if dice.random() < 0.4:
            dice.choice([vault.push, vault.push, vault.pull])()
    exchange(*team)
    assert shared_state(tv) == shared_state(bob) == shared_state(carol)
    assert [vault.verify() for vault in team] == [[], [], []]
    (fresh := open_vault(tv.path.parent, "fresh")).pull(remote)
    assert shared_state(fresh) == shared_state(tv) and fresh.verify() == []


@pytest.mark.parametrize("fault", ["drop", "lose reply"])
def test_after_a_broken_connection_nothing_is_uploaded_again(tv, bob, calls, bucket, fault):
    start(tv)
    proxy = bucket.proxy()

    def is_entry(method, path):
        return method == "PUT" and "/log/" in path

    proxy.fault = lambda method, path: (
        fault if is_entry(method, path) else 400 if sent() and fault != "drop" else None
    )

    def sent():
        return any(is_entry(*each) for each in proxy.requests)

    with pytest.raises(StorageError):
        tv.push(bucket.url)
    proxy.fault = lambda method, path: None
    proxy.requests.clear()
    tv.push(bucket.url)
    uploads = [path for method, path in proxy.requests if method == "PUT" and "/objects/" in path]
    assert uploads == [] and tv.verify() == []
    bob.pull(bucket.url)
    assert shared_state(bob) == shared_state(tv)
    for sync in (tv.push, bob.pull):
        proxy.requests.clear()
        sync()
        assert len(proxy.requests) <= 5


def test_a_careless_store_a_wrong_key_and_a_missing_bucket_are_each_named(tv, bucket, monkeypatch):
    add(tv, {1: "one"})
    proxy = bucket.proxy()
    proxy.fault = lambda method, path: "ignore condition"
    with pytest.raises(StorageError, match="put-if-absent"):
        tv.push(bucket.url)
    proxy.fault = lambda method, path: None
    with pytest.raises(TableVaultError, match="bucket"):
        tv.push("s3://no-such-bucket/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-wrong-secret")
    with pytest.raises(StorageError, match=r"denied.*AWS_SECRET_ACCESS_KEY") as error:
        tv.push(bucket.url)
    assert "made-up" not in str(error.value) and traces(tv.path, "made-up") == {}


def forge(remote, kind, edit, folder):
    """Push again the first item of a kind, with its record changed, as a hostile writer could."""
    place = Remote(remote)
    *_, last = place.read(place.start()[1])
    folder.mkdir()

    def read(checksum):
        place.fetch([checksum], folder)
        return json.loads((folder / checksum).read_bytes())

    change = read(last.payload["change"])
    item = next(each for each in change["items"] if each["kind"] == kind)
    record = read(item["record"]) if kind != "module" else {}
    more = edit(change, item, record) or {}
    item["record"] = hash_of(data := json.dumps(record).encode())
    changed = json.dumps({**change, "items": [item]}).encode()
    place.commit(
        last.position, {"change": hash_of(changed)}, {hash_of(data): data, hash_of(changed): changed, **more}
    )


def escaping_artifact(change, item, record):
    (column,) = (each for each in record["info"]["schema"] if each.get("manifest"))
    data = json.dumps({"../../../../../../escaped": column["checksum"]}).encode()
    column["manifest"] = record["info"]["checksums"]["manifests/0001-file.json"] = hash_of(data)
    return {hash_of(data): data}


FORGERIES = {
    "newer format": ("table", lambda change, item, record: change.update(format=99), "format 99"),
    "table name": ("table", lambda change, item, record: record.update(name="../../escaped"), "not a legal"),
    "module name": ("module", lambda change, item, record: item.update(id="../../escaped"), "cannot hold"),
    "file name": (
        "instance",
        lambda c, i, record: record["info"]["checksums"].update({"../../../escaped": "0" * 64}),
        "cannot hold",
    ),
    "checksum": (
        "instance",
        lambda c, i, record: record["info"]["checksums"].update({"data/a.json": "../../catalog.sqlite"}),
        "cannot hold",
    ),
    "artifact name": ("instance", escaping_artifact, "not a name that an artifact"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_remote_changes_nothing(tv, bob, remote, tmp_path, forgery):
    (file := tmp_path / "a.txt").write_text("a")
    tv.ingest("docs", pd.DataFrame({"id": [1], "file": [str(file)]}), dtypes={"file": "artifact_string"})
    module(tv, "X = 1")
    tv.push(remote)
    kind, edit, message = FORGERIES[forgery]
    forge(remote, kind, edit, tmp_path / "forging")
    with pytest.raises((FormatError, ArtifactError), match=message):
        bob.pull(remote)
    assert (bob.get_tables(), bob.get_code_modules(), bob.verify()) == ([], {}, [])
    assert not list(tmp_path.rglob("escaped*"))


def test_a_damaged_object_is_refused_and_no_code_runs(tv, bob, calls, remote):
    module(tv, "note('imported')\ndef label(text):\n    return text")
    add(tv, {1: "one"})
    label(tv)
    tv.push(remote)
    pack = max(
        (each for each in Path(remote).rglob("*") if each.is_file()), key=lambda each: each.stat().st_size
    )
    pack.chmod(0o644)
    pack.write_bytes((whole := pack.read_bytes()).replace(b"imported", b"tampered"))
    calls.take()
    with pytest.raises(FormatError, match=r"damaged|sound"):
        bob.pull(remote)
    pack.write_bytes(whole)
    bob.pull(remote)
    assert stale(bob) == [] and bob.explain("labels", 1, "label").value == "one" and calls.take() == []


def test_a_format_1_vault_can_be_pulled_from_and_pushed(bob, carol, calls, remote, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.gz") as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path / "old")
    bob.pull(folder := tmp_path / "old/vault")
    assert "format: 1" in (folder / "description.yaml").read_text()
    old = TableVault(folder, "alice")
    assert "pushed" in said(old, old.push(remote))
    carol.pull(remote)
    for vault in (bob, carol):
        assert vault.get_tables() == old.get_tables() and stale(vault) == ["failing"] and vault.verify() == []
        assert vault.explain("labels", "b.txt", "genre").correction.author == "bob"
        for table in ("labels", "features"):
            assert vault.get_process(vault.execute_instance(table, max_cost=0)).computed == 0
