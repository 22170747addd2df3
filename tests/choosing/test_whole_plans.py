import json

import pandas as pd
import pytest
from model_server import ModelServer
from support import write_docs

from tablevault import BudgetError, call, llm


def spent(tv, operations):
    return sum(tv.get_process(each).computed for each in operations)


def add_docs(tv, count):
    tv.ingest("docs", pd.DataFrame({"id": range(count), "n": range(count)}), primary_key="id")


def test_a_plan_of_everything_bounds_what_a_refresh_does(tv, build, downstream, calls):
    build("base", 50)
    downstream()
    assert tv.plan().calls == 0
    add_docs(tv, 110)
    calls.take()
    instances = len(tv.get_dataframe("_instances"))
    plan = tv.plan()
    assert [(each.table, each.calls, each.bound) for each in plan.builders] == [
        ("labels", 10, None),
        ("loud", 10, "at most"),
    ]
    assert "at most 20 calls" in repr(plan) and json.loads(json.dumps(plan.to_dict()))["bound"] == "at most"
    assert tv.plan("labels", upstream=True).calls == 10
    assert calls.take() == [] and len(tv.get_dataframe("_instances")) == instances
    assert 10 <= spent(tv, tv.refresh()) <= 20


def test_a_filter_on_cells_not_made_yet_gives_an_upper_bound(tv, build):
    build("base", 105)
    size = call("work.size", n="<<docs.n[self.key]>>", limit=1)
    tv.build("kept", rows="labels", where="size = 'small'", columns={"again": size})
    add_docs(tv, 110)
    plan = tv.plan()
    assert (plan.bound, plan.calls) == ("at most", 20)
    assert spent(tv, tv.refresh()) == 15


def test_a_folder_is_priced_and_nothing_is_written(tv, tmp_path):
    write_docs(tv, {1: "one", 2: "two", 3: "three"})
    with ModelServer() as server:
        for table, source in [("first", "docs"), ("second", "first")]:
            (folder := tmp_path / "flow" / table).mkdir(parents=True)
            ask = {"builder_type": "LLMBuilder", "model": "openai/gpt-4o-mini", "base_url": server.url}
            ask |= {"prompt": f"{table} <<{source}.text[self.key]>> <<self.id[index]>>"}
            (folder / "table.yaml").write_text(json.dumps({"rows": source, "columns": {"text": ask}}))
        plan = tv.plan(folder=tmp_path / "flow")
        assert (plan.calls, plan.bound) == (6, "at most") and plan.cost > 0
        assert tv.get_tables() == ["docs"] and not server.requests
        assert spent(tv, tv.run(tmp_path / "flow")) == 6
        assert tv.plan(folder=tmp_path / "flow").calls == 0


def test_the_pause_at_a_cap_counts_every_builder(tv):
    write_docs(tv, {n: f"text {n}" for n in range(6)})
    with ModelServer() as server:
        columns = {
            name: llm(f"{name} <<docs.text[self.key]>>", model="openai/gpt-4o-mini", base_url=server.url)
            for name in "ab"
        }
        with pytest.raises(BudgetError):
            tv.build("labels", rows="docs", columns=columns, max_cost=0, process_id="capped")
        assert tv.get_process("capped").total == 12
