"""`vectors.nearest`."""

import numpy as np
import pandas as pd
import pytest

from tablevault import ArgumentError, call, embed, llm
from tablevault.builders.functions.vectors import nearest

VECTORS = pd.Series([np.array([1.0, 0]), None, np.array([0, 5.0]), np.array([2.0, 0]), np.zeros(2)])
NAMES = pd.Series(["east", "null", "north", "far east", "zero"])


def test_retrieval_feeds_a_prompt(lab):
    model = {"model": "openai/text-embedding-3-small", "base_url": lab.server.url}
    lab.docs(["cats purr", "dogs bark", "fish swim"])
    lab.tv.ingest("questions", pd.DataFrame({"q": ["who can swim", "why do dogs bark"]}), primary_key="q")
    lab.tv.build("index", rows="docs", columns={"vector": embed("<<docs.text[self.key]>>", **model)})
    found = {"query": "<<self.vector[index]>>", "vectors": "<<index.vector>>", "values": "<<docs.text>>"}
    columns = {
        "vector": embed("<<self.q[index]>>", **model),
        ("passage", "score"): call(nearest, **found, scores=True),
        "answer": llm(**lab.fields | {"prompt": "<<self.passage[index]>>"}),
    }
    lab.tv.build("out", rows="questions", columns=columns)
    assert lab.answers() == ["echo: fish swim", "echo: dogs bark"]
    assert lab.answers("score") == pytest.approx([1 / 6**0.5, 2 / 8**0.5])


def test_best_first_with_ties_in_order_and_nulls_skipped():
    assert nearest([3, 1], VECTORS, NAMES, k=9) == ["east", "far east", "north", "zero"]
    assert nearest([3, 1], VECTORS, k=1) == [0]
    assert nearest([0, 1], VECTORS, NAMES, scores=True) == {"nearest": "north", "score": 1.0}
    assert nearest([0, 1], VECTORS, NAMES.to_frame("name"), k=1) == [{"name": "north"}]
    assert nearest(None, VECTORS, NAMES) is None
    assert nearest([0, 1], VECTORS[:0], k=2) == []


def test_a_batch_gives_what_single_rows_give_and_what_a_full_sort_gives():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(10_000, 64)).astype(np.float32)
    vectors, queries = pd.Series(list(matrix)), [None, *random.normal(size=(5, 64))]
    batch = nearest(queries, vectors, k=5, scores=True)
    assert batch == [nearest(query, vectors, k=5, scores=True) for query in queries]
    cosines = matrix @ queries[1] / np.linalg.norm(matrix, axis=1)
    assert batch[1]["nearest"] == np.argsort(-cosines)[:5].tolist()


def test_each_row_of_a_batch_may_have_its_own_candidates():
    assert nearest([1, 0], [VECTORS[2:], VECTORS[:3]], [NAMES[2:], NAMES[:3]]) == ["far east", "east"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": [1, 2, 3]}, "embed both with one model"),
        ({"query": "text"}, "query must be one vector"),
        ({"query": [np.nan, 1]}, "no NaN"),
        ({"vectors": NAMES}, "vectors must hold vectors"),
        ({"vectors": pd.Series([[1, 2], [1]])}, "of one length"),
        ({"vectors": VECTORS.to_frame()}, "one column"),
        ({"values": NAMES[:2]}, "5 vectors but 2 values"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ArgumentError, match=message):
        nearest(**{"query": [1, 0], "vectors": VECTORS} | change)
