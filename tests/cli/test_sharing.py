"""push, pull and clone."""

from support import cells, write_docs

from tablevault import TableVault


def test_push_clone_and_pull(cli, tv, tmp_path):
    write_docs(tv, 2)
    remote, copy = str(tmp_path / "remote"), str(tmp_path / "copy")
    assert "pushed 1 instance of docs" in cli("push", remote)
    assert "pulled 1 instance of docs" in cli("clone", remote, copy)
    (bob := TableVault(copy, "bob")).correct("docs", 1, "text", "fixed")
    assert "1 instance not pushed" in cli("status", "--vault", copy)
    bob.push()
    assert "1 correction of docs" in cli.json("pull")["notes"][0] and cells(tv, "docs")["text"][1] == "fixed"
    assert "not pushed" not in cli("status")


def test_a_clone_of_nothing_makes_no_vault(cli, tmp_path):
    assert "nowhere" in cli.error("clone", str(tmp_path / "nowhere"), str(tmp_path / "copy"))
    assert not (tmp_path / "copy").exists()
