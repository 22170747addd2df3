"""`matching.similar` and `matching.clusters`."""

import math
import random
from collections import Counter

import pandas as pd
import pytest
from support import SHARED_DATA, cells, column, draft, module, needs_real_data, write, write_docs

from tablevault import ArgumentError, TableVaultError, call
from tablevault.builders.functions import matching
from tablevault.builders.functions.matching import clusters, similar

TEXTS = pd.Series(["Sony PS-LX350H", None, "Bose speaker", "bose  SPEAKER", "C#", "C++", "Café"])
LOOKUP = {"query": "<<a.text[self.key]>>", "texts": "<<b.text>>", "values": "<<b.id>>"}


def test_best_first_with_ties_in_order_and_nulls_skipped():
    assert similar("Bose speaker", TEXTS, k=3, scores=True) == {"nearest": [2, 3, 0], "score": [1, 1, 0]}
    assert similar(["pslx350h", "c++", "CAFE", None], TEXTS, TEXTS) == ["Sony PS-LX350H", "C++", "Café", None]
    assert similar("bose", TEXTS, TEXTS.to_frame("name"), k=1) == [{"name": "Bose speaker"}]
    assert similar("東京都", ["京都府", "東京都庁", "\ud800"]) == 1
    assert similar("", ["", "a"], k=3, scores=True) == {"nearest": [0, 1], "score": [0, 0]}
    assert (similar("a", [], k=2), similar("a", [None])) == ([], None)


def test_scores_are_those_of_plain_tf_idf_whatever_the_batch(monkeypatch):
    monkeypatch.setattr(matching, "_TEXTS_AT_ONCE", 7)
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcd ", k=draw.randrange(20))) for _ in range(80)]
    queries, texts = [f"{each} z" for each in texts[:20]], texts[20:]

    def grams(text):
        return Counter(f" {word} "[at : at + 3] for word in text.split() for at in range(len(word)))

    holders = Counter(gram for text in texts for gram in grams(text))

    def unit(text):
        weights = {gram: n * (math.log(61 / (1 + holders[gram])) + 1) for gram, n in grams(text).items()}
        return {gram: weight / math.hypot(*weights.values()) for gram, weight in weights.items()}

    batch = similar(queries, texts, k=60, scores=True)
    assert batch == [similar(query, texts, k=60, scores=True) for query in queries]
    for query, found in zip(map(unit, queries), batch, strict=True):
        wanted = [sum(query.get(gram, 0) * weight for gram, weight in unit(text).items()) for text in texts]
        assert found["score"] == pytest.approx(sorted(wanted, reverse=True))
        assert found["score"] == pytest.approx([wanted[at] for at in found["nearest"]])


@pytest.fixture
def lists(tv):
    write_docs(tv, {n: f"item {n}" for n in range(50)}, "a")
    write_docs(tv, {100 + n: f"Item-{n} {n}" for n in range(50)}, "b")
    return tv


def test_a_plain_call_prepares_the_texts_once_and_is_reused_by_row(lists, monkeypatch):
    made, init = [], matching.TrigramIndex.__init__
    monkeypatch.setattr(matching.TrigramIndex, "__init__", lambda *given: made.append(init(*given)))
    recipe = call("matching.similar", **LOOKUP, k=1)
    wanted = [[100 + n] for n in range(50)]
    lists.build("out", rows="a", columns={"near": recipe})
    assert (cells(lists, "out")["near"], len(made)) == (wanted, 1)
    assert "item 7" in str(lists.explain("out", 7, "near"))
    write_docs(lists, {n: f"item {n or 1}" for n in range(50)}, "a")
    assert lists.get_process(lists.build("out", rows="a", columns={"near": recipe})).computed == 1
    for number, options in enumerate([{"batch_size": 7}, {"return_type": "row-wise"}]):
        lists.build(f"out{number}", rows="a", columns={"near": recipe.options(**options)})
        assert cells(lists, f"out{number}")["near"] == [[101], *wanted[1:]]
    assert len(made) == 2 + 8 + 50


def test_each_row_may_have_its_own_candidates(tv):
    write(
        tv, "a", {"id": [1, 2], "text": ["cat", "dog"], "among": [["dot", "cap"], ["dot", "cap", "x"]]}, "id"
    )
    near = call("matching.similar", query="<<a.text[self.key]>>", texts="<<a.among[self.key]>>")
    tv.build("out", rows="a", columns={"near": near})
    assert cells(tv, "out")["near"] == [1, 0]


def test_a_query_that_is_no_text_fails_only_its_row(lists):
    write_docs(lists, {0: "item 3", 1: 5, 2: None}, "a")
    lists.build("out", rows="a", columns={"near": call("matching.similar", **LOOKUP)}, on_error="continue")
    assert cells(lists, "out")["near"] == [103, None, None]
    assert "query must be one text" in str(lists.explain("out", 1, "near"))
    assert "query must be one text" not in str(lists.explain("out", 2, "near"))


def test_a_vault_module_of_the_same_name_is_still_called_row_by_row(lists):
    module(lists, "def similar(query, texts, values):\n    return query.upper()\n", "matching")
    lists.build("out", rows="a", columns={"near": call("matching.similar", **LOOKUP)})
    assert cells(lists, "out")["near"][0] == "ITEM 0"


@needs_real_data
def test_ten_candidates_hold_98_percent_of_the_abt_buy_matches(tv):
    folder = SHARED_DATA / "abt-buy"
    for name in ("abt", "buy"):
        tv.ingest(name, pd.read_csv(folder / f"{name}.csv.gz"), primary_key="id")
    near = call(
        "matching.similar", query="<<abt.name[self.key]>>", texts="<<buy.name>>", values="<<buy.id>>", k=10
    )
    tv.build("candidates", rows="abt", columns={"near": near})
    found = tv.get_dataframe("candidates").set_index("id")["near"]
    matches = pd.read_csv(folder / "abt_buy_matches.csv.gz").to_numpy()
    assert set(found.map(len)) == {10}
    assert sum(buy in found[abt] for abt, buy in matches) / len(matches) >= 0.98


def test_clusters_are_named_by_their_least_item_whatever_the_order():
    draw = random.Random(0)
    pairs = [(draw.randrange(100), draw.randrange(100)) for _ in range(70)]
    least = {item: item for item in sorted({item for pair in pairs for item in pair})}
    for one, other in pairs * len(pairs):
        least[one] = least[other] = min(least[one], least[other])
    for _ in range(5):
        left, right = zip(*(draw.sample(pair, 2) for pair in draw.sample(pairs, len(pairs))), strict=True)
        assert clusters(list(left), list(right)) == {"item": list(least), "cluster": list(least.values())}


def test_an_item_paired_with_null_stands_alone():
    found = clusters(pd.Series([10, None, 9]), pd.Series(["b", "a", None]))
    assert found == {"item": [9, 10, "a", "b"], "cluster": [9, 10, "a", 10]}


def clusters_of(tv, condition=""):
    index = {
        "builder_type": "IndexBuilder",
        "changed_columns": ["item", "cluster"],
        "primary_key": ["item"],
        "code_module": "matching",
        "python_function": "clusters",
        "arguments": {"left": f"<<pairs.a{condition}>>", "right": f"<<pairs.b{condition}>>"},
    }
    draft(tv, "groups", index=index)
    tv.execute_instance("groups")
    return cells(tv, "groups")


def test_clusters_make_a_table_that_follows_its_pairs(tv):
    write(tv, "pairs", {"a": ["c", "b", "x"], "b": ["b", "a", "a"], "same": [True, True, False]}, "a")
    assert clusters_of(tv, "[same::true]") == {"item": ["a", "b", "c"], "cluster": ["a"] * 3}
    tv.correct("pairs", "x", "same", True)
    tv.refresh()
    assert cells(tv, "groups")["item"] == ["a", "b", "c", "x"]
    write(tv, "pairs", tv.get_dataframe("pairs")[:0], "a")
    assert clusters_of(tv) == {"item": [], "cluster": []}


def test_failed_cells_do_not_shift_the_pairs(tv):
    write_docs(tv, 3)
    module(tv, "def item(n, bad):\n    return 12 // (n - bad)\n")
    sides = {name: column(name, "item", {"n": "<<self.id[index]>>", "bad": n}) for n, name in enumerate("ab")}
    draft(tv, "pairs", **sides)
    tv.execute_instance("pairs", on_error="continue")
    with pytest.raises(TableVaultError, match="failed"):
        clusters_of(tv)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (similar, (TEXTS, TEXTS), "query must be one text"),
        (similar, (["a", 1], TEXTS), "query must be one text"),
        (similar, ("a", "text"), "one column of texts"),
        (similar, ("a", ["a", 1]), "one of them is 1"),
        (similar, ("a", TEXTS, [1]), "7 texts but 1 values"),
        (similar, ("a", TEXTS, None, 0), "k must be"),
        (clusters, ([1], [1, 2]), "left has 1 items but right has 2"),
        (clusters, ("a", [1]), "left must be one column"),
        (clusters, ([1], [[2]]), r"right has \[2\] in row 0"),
    ],
)
def test_bad_input_is_refused(function, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        function(*arguments)
