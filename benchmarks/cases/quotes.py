"""Placing a model's quotes in their source, against LangExtract's aligner.

TABLEVAULT_TEXTS names a folder with `.txt` files, at any depth. Both get the same passages, of the size that
`extract` sends by default, and the same quotes in the text's order.
"""

import json
import math
import os
import random
import re
from pathlib import Path

from measure import Result, scaled, timed
from peers.environments import Peer, run_script

from tablevault.builders.functions.documents import split_text
from tablevault.recipes.quotes import Passage

LANGEXTRACT = Peer("langextract", "LangExtract", "langextract==1.7.1", 0)
PASSAGE, REAL, INVENTED = 24_000, 20, 4
_CHANGES = [
    lambda quote: " ".join(quote.split()),
    lambda quote: quote.translate(str.maketrans("‘’“”'\"", "''\"\"’”")),
    lambda quote: quote.lower(),
    lambda quote: re.sub(r"--|[-—]", " – ", quote),
]


def quotes(folder: Path, scale: float) -> list[Result]:
    if not (source := os.environ.get("TABLEVAULT_TEXTS")):
        return [Result("skipped", "TABLEVAULT_TEXTS does not name the texts", math.nan, "")]
    whole = "\n\n".join(path.read_text("utf-8") for path in sorted(Path(source).rglob("*.txt")))
    whole, chance = whole[: scaled(1_000_000, scale)], random.Random(0)
    cases = [(text, _quotes_of(text, chance)) for text in split_text(whole, PASSAGE)]
    task = [(text, [quote for quote, _ in given]) for text, given in cases]
    wanted = [span for _, given in cases for _, span in given]
    with timed() as clock:
        ours = [span for text, given in task for span in map(Passage(text).place, given)]
    (folder / "task.json").write_text(json.dumps(task))
    run_script(LANGEXTRACT, folder, "on_langextract.py")
    theirs, cpu = json.loads((folder / "result.json").read_text())
    (found, placed), (peer_found, peer_placed) = (_score(each, wanted) for each in (ours, theirs))
    real, invented = len(wanted) - wanted.count(None), wanted.count(None)
    return [
        Result(
            f"locate {real:,} changed quotes, against LangExtract",
            f"{found:,} against {peer_found:,}",
            found / peer_found,
            at_least=1,
        ),
        Result(f"place {invented} invented quotes", f"LangExtract places {peer_placed}", placed, "", 0),
        Result(
            f"speed on {len(whole) / 1e6:.1f} MB, against LangExtract",
            f"{clock.cpu:.2f} CPU seconds against {cpu:.2f}",
            cpu / clock.cpu,
            at_least=10,
        ),
    ]


def _quotes_of(text: str, chance: random.Random) -> list[tuple[str, tuple[int, int] | None]]:
    """Runs of words with some changes, each with its place. An invented one has a word put in, and none."""
    runs = list(re.finditer(r"(?:\S+\s+){11}\S+", text))
    chosen = sorted(chance.sample(runs, min(len(runs), REAL + INVENTED)), key=re.Match.start)
    invented, found = chance.sample(chosen, len(chosen) * INVENTED // (REAL + INVENTED)), []
    for run in chosen:
        quote = run[0]
        for change in chance.sample(_CHANGES, chance.randint(1, len(_CHANGES))):
            quote = change(quote)
        if run in invented:
            words = quote.split()
            found.append((" ".join([*words[:5], "never", *words[5:]]), None))
        else:
            found.append((quote, run.span()))
    return found


def _score(spans: list, wanted: list) -> tuple[int, int]:
    """The real quotes whose span covers most of their place, and the invented ones that have any."""
    pairs = [(span, right) for span, right in zip(spans, wanted, strict=True) if span]
    real = [(min(a[1], b[1]) - max(a[0], b[0])) / (b[1] - b[0]) for a, b in pairs if b]
    return sum(share > 0.5 for share in real), len(pairs) - len(real)
