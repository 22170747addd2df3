import pytest


@pytest.fixture
def drop(tmp_path):
    """Writes a file into the folder `drop.folder`, and gives its path."""

    def save(name, content):
        (path := save.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    save.folder = tmp_path / "drop"
    return save
