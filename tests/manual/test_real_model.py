"""The README's example, against the real model that it names."""

import os
import re

import pytest

from tablevault import TableVault, llm

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("TABLEVAULT_TEST_DOWNLOADS"),
        reason="the README's example downloads a chat model of 730 MB; run make test-model",
    ),
    pytest.mark.timeout(900),
]


def test_the_readme_prints_what_it_shows_and_its_model_fills_a_schema(root, run, tmp_path, server):
    blocks = dict(re.findall(r"^```(python|text)\n(.*?)^```", (root / "README.md").read_text(), re.M | re.S))
    assert run("-c", blocks["python"]) == blocks["text"]
    tv = TableVault(tmp_path / "vault", "bob")
    calls = tv.sql(
        "select cost, (detail::json ->> '$.reply.usage.prompt_tokens_details.cached_tokens')::int as cached "
        "from _calls where requested_model is not null order by time"
    )
    assert calls["cost"].tolist() == [0] * 6 and calls["cached"][1:].min() > 40
    assert server.requests == [] and tv.verify() == []

    model = re.search(r'"(local/.*)"', blocks["python"])[1]
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    person = llm(
        "Ada is 36. Give her name and age.", model=model, schema=schema, parameters={"temperature": 0}
    )
    tv.build("people", rows="select id from messages where id = 0", columns={("name", "age"): person})
    assert tv.get_dataframe("people")[["name", "age"]].to_numpy().tolist() == [["Ada", 36]]
