import pytest
from sharing.team import open_vault


@pytest.fixture(params=["folder", "bucket"])
def anywhere(request, tmp_path):
    """A remote of each kind."""
    return str(tmp_path / "remote") if request.param == "folder" else request.getfixturevalue("bucket").url


@pytest.fixture
def remote(tmp_path):
    return str(tmp_path / "remote")


@pytest.fixture
def bob(tmp_path, calls):
    return open_vault(tmp_path, "bob")


@pytest.fixture
def carol(tmp_path, calls):
    return open_vault(tmp_path, "carol")
