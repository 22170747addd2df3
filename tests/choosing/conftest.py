import pandas as pd
import pytest
from support import module

from tablevault import call


@pytest.fixture
def build(tv, calls):
    """Docs sorted by their gold label, and a way to label them: "big" above a limit."""
    numbers = range(100)
    gold = ["big" if n >= 50 else "small" for n in numbers]
    tv.ingest("docs", pd.DataFrame({"id": numbers, "n": numbers, "gold": gold}), primary_key="id")
    module(
        tv,
        """
        def size(n, limit, broken=None):
            if note(n) == broken:
                raise ValueError("no answer")
            return "big" if n >= limit else "small"

        def loud(text):
            return note(text).upper()
        """,
    )

    def build(version, limit, broken=None, **options):
        size = call("work.size", n="<<docs.n[self.key]>>", limit=limit, broken=broken)
        return tv.build("labels", rows="docs", columns={"size": size}, version=version, **options)

    return build


@pytest.fixture
def downstream(tv):
    def build(name="loud", source="labels"):
        tv.build(name, rows=source, columns={"loud": call("work.loud", text=f"<<{source}.size[self.key]>>")})

    return build


@pytest.fixture
def stale(tv):
    return lambda: {row.table for row in tv.status().itertuples() if row.stale}
