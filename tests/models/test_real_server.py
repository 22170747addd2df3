"""Opt-in: both SDKs against a real server of your own. docs/models.md says how to run it."""

import os
from pathlib import Path

import pytest

URL = os.environ.get("TABLEVAULT_TEST_BASE_URL")
MODEL = os.environ.get("TABLEVAULT_TEST_MODEL", "smol")
DOCUMENTS = os.environ.get("TABLEVAULT_TEST_DOCUMENTS")
CHOICES = ["fiction", "nonfiction"]

pytestmark = pytest.mark.skipif(
    not (URL and DOCUMENTS), reason="set TABLEVAULT_TEST_BASE_URL and TABLEVAULT_TEST_DOCUMENTS"
)


@pytest.mark.timeout(1800)
def test_twenty_documents_are_labelled_validated_recorded_and_reused(both, provider):
    paths = sorted(Path(DOCUMENTS).rglob("*.txt"))
    paths = [paths[at * len(paths) // 20] for at in range(20)]
    both.docs([path.read_text(encoding="utf-8")[:600] for path in paths])
    fields = {
        "prompt": "<<docs.text[self.key]>>\n\nIs the text above fiction or nonfiction? Answer with one word.",
        "system": "You answer with exactly one word: fiction or nonfiction.",
        "model": f"{provider}/{MODEL}",
        "base_url": URL,
        "choices": CHOICES,
        "parameters": {"max_tokens": 24},
        "retries": 1,
        "nthreads": 2,
        "on_error": "continue",
    }
    process = both.build(**fields)
    answers, calls = both.answers(), both.ledger()
    print(f"\n{provider}: {process.summary()}; {len(calls)} attempts")
    print(calls[["input_tokens", "output_tokens"]].sum().to_dict(), calls["error"].dropna().tolist())
    print([(path.parent.name, answer) for path, answer in zip(paths, answers, strict=True)])
    assert set(answers) <= {*CHOICES, None}
    assert 0 < process.computed == 20 - answers.count(None) == calls["error"].isna().sum()
    assert (calls["input_tokens"] > 0).all()
    assert both.build(**fields).computed <= process.failed
