import pytest

from tablevault.builders.functions.documents import extract_text


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return saved


@pytest.fixture
def extract(saved):
    return lambda name, content, **options: extract_text(saved(name, content), **options)
