import json

import pytest
from model_server import ModelServer
from support import cells, column, execute, index_of, write_docs

from tablevault import ArgumentError, BudgetError, llm


def test_it_runs_only_the_corrected_rows_and_commits_nothing(tv, labels, calls, new_prompt):
    tv.correct("labels", 1, "label", "b:one")
    tv.correct("labels", 2, "label", "other")
    instances = tv.get_table_instances("labels")
    new_prompt("b", "new")
    score = tv.score("labels", "new")
    assert (score.agreed, score.total, score.agreement) == (1, 2, 0.5)
    assert [(cell["key"], cell["expected"], cell["got"]) for cell in score.cells] == [
        (1, "b:one", "b:one"),
        (2, "other", "b:two"),
    ]
    assert [text for name, text in calls.take() if name == "label"] == ["one", "two"]
    assert tv.get_table_instances("labels") == instances
    assert "agrees with 1 of 2 corrections (50%)" in repr(score)
    assert json.loads(json.dumps(score.to_dict()))["agreed"] == 1

    assert tv.score("labels", "new").computed == 0
    assert tv.score("labels").agreed == 0
    assert calls.take() == []


def test_two_prompts_compare_by_agreement_and_cost(tv):
    write_docs(tv, {1: "one", 2: "two", 3: "three"})
    with ModelServer(lambda request: "yes" if "carefully" in request.prompt else "no") as server:

        def build(version, prompt, model, **options):
            ask = llm(f"{prompt} <<docs.text[self.key]>>", model=model, base_url=server.url)
            tv.build("labels", rows="docs", columns={"label": ask}, version=version, **options)

        build("base", "Say", "openai/gpt-4o-mini")
        tv.correct("labels", 2, "label", "yes")
        build("long", "Think carefully and say", "openai/gpt-4o", execute=False)
        with pytest.raises(BudgetError, match="max_cost"):
            tv.score("labels", "long", max_cost=0)
        short, long = tv.score("labels"), tv.score("labels", "long")
        assert (short.agreement, long.agreement) == (0, 1)
        assert 0 < short.cost < long.cost == tv.score("labels", "long").cost
        assert len(server.requests) == 4

        tv.execute_instance("labels", "long")
        assert cells(tv, "labels", version="long")["label"] == ["yes"] * 3
        assert len(server.requests) == 6
    assert tv.get_active_processes() == {}


def test_lapsed_corrections_are_no_ground_truth(tv, labels):
    with pytest.raises(ArgumentError, match="no corrections"):
        tv.score("labels")
    tv.correct("labels", 1, "label", "x")
    tv.correct("labels", 2, "label", "y")
    write_docs(tv, {1: "uno", 2: "two"})
    assert [cell["key"] for cell in tv.score("labels").cells] == [2]
    write_docs(tv, {1: "uno"})
    with pytest.raises(ArgumentError, match="has lapsed or lost its row"):
        tv.score("labels")


def test_one_that_judged_a_changed_index_column_is_left_out(tv, labels):
    index = index_of(changed_columns=["id", "text"], arguments={"df": "<<docs>>"})
    execute(tv, "own", index=index, label=column("label", "label", {"text": "<<self.text[index]>>"}))
    tv.correct("own", 1, "label", "x")
    tv.correct("own", 2, "label", "y")
    write_docs(tv, {1: "uno", 2: "two"})
    assert [cell["key"] for cell in tv.score("own").cells] == [2]


def test_a_failed_call_disagrees(tv, labels):
    tv.correct("labels", 1, "size", None)
    tv.create_code_module("work", text=tv.get_code_modules()["work"].replace("len(text)", "1 / 0"))
    (cell,) = tv.score("labels").cells
    assert not cell["agrees"]
    assert "ZeroDivisionError" in cell["error"]


def test_a_version_that_is_no_name_is_refused(tv, labels):
    with pytest.raises(ArgumentError, match="version"):
        tv.score("labels", "\ud800")
