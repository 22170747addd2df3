"""Align the quotes in `task.json` with LangExtract, at its defaults. No model is asked."""

import json
import time
from pathlib import Path

from langextract.data import Extraction
from langextract.resolver import Resolver


def aligned(text, quotes):
    given = [Extraction("quote", quote, extraction_index=at) for at, quote in enumerate(quotes)]
    found = {each.extraction_index: each.char_interval for each in Resolver().align(given, text, 0, 0)}
    return [(span := found.get(at)) and (span.start_pos, span.end_pos) for at in range(len(quotes))]


task = json.loads(Path("task.json").read_text())
aligned("A first use loads what it needs.", ["first use", "it needed"])
start = time.process_time()
spans = [span for text, quotes in task for span in aligned(text, quotes)]
Path("result.json").write_text(json.dumps([spans, time.process_time() - start]))
