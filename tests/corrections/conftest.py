import pytest
from support import column, execute, module, write_docs

from tablevault.writes.build.recipes import builder_text


@pytest.fixture
def labels(tv, calls):
    """Three docs, and a table whose `loud` reads its own `label`. Its calls are taken already."""
    write_docs(tv, {1: "one", 2: "two", 3: "three"})
    module(
        tv,
        """
        def label(text, prefix="a"):
            note(["label", text])
            return f"{prefix}:{text}"

        def loud(text):
            note(["loud", text])
            return text.upper()

        def size(text):
            return len(text)
        """,
    )
    execute(
        tv,
        "labels",
        label=column("label", "label"),
        loud=column("loud", "loud", {"text": "<<self.label[index]>>"}),
        size=column("size", "size"),
    )
    calls.take()


@pytest.fixture
def new_prompt(tv):
    """Draft the labels again, with another prefix."""

    def draft(prefix, version="base"):
        tv.create_instance("labels", version, origin_id=tv.get_table_instances("labels")[0])
        fields = column("label", "label", {"text": "<<docs.text[self.key]>>", "prefix": prefix})
        tv.create_builder_file("labels", "label", version, text=builder_text(fields))

    return draft


@pytest.fixture
def stale(tv):
    return lambda: {row.table for row in tv.status().itertuples() if row.stale}
