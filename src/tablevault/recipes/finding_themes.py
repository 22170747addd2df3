"""`themes`: a table of the themes in some texts, found from a bounded and varied sample."""

import re
import zlib
from itertools import chain, zip_longest
from typing import Any

from tablevault import ArgumentError, Recipe
from tablevault.plugins import CallError
from tablevault.recipes import requesting
from tablevault.recipes.requesting import AskAll, ask_each, size

_FIND = "Name {} themes that the texts below fall into. Give each a short name, and a sentence about it."
_MERGE = "These themes were found in parts of one set of texts. Merge them into {} distinct themes."
_OTHER = {"name": "other", "description": "Fits none of the other themes."}
_MOST_TEXTS, _MOST_REQUESTS, _MOST_OF_A_TEXT, _USUAL_MOST_THEMES = 300, 8, 1000, 12
_WORD = re.compile(r"[^\W\d]{3,}")
_TEXT = {"type": "string"}
_THEME = {"properties": {"theme": _TEXT, "description": _TEXT}, "required": ["theme", "description"]}
_THEMES = {"type": "array", "items": {"type": "object", **_THEME}, "minItems": 1}


def themes(texts: str, count: int | None = None, prompt: str = "", **fields: Any) -> Recipe:
    """For `rows`: up to `count` themes and "other", with the key `theme`, a `description` and a `name`.

    `texts` is a column, such as `"<<tickets.text>>"`. `name` starts as the key, and can be corrected. The
    table stays as it is when the texts change, until `force_execute=True`. `fields` are as for `extract`.
    """
    if not isinstance(texts, str) or "<<" not in texts:
        raise ArgumentError('themes() takes a column as its texts, such as "<<tickets.text>>".')
    own = {"texts": texts, "count": count, "prompt": prompt}
    fields = {"keep_answers": True, "cache": "row", **fields}
    made = requesting.recipe("themes", find_themes, own, fields, "choices", "schema", "when")
    return made.options(changed_columns=["theme", "description", "name"], primary_key="theme", texts=[])


def find_themes(texts: Any, count: int | None = None, ask_all: AskAll = ask_each, **given: Any) -> list[Any]:
    """The function behind `themes`."""
    prompt, limit = given.pop("prompt", ""), given.pop("max_input_tokens", None)
    most, how_many = count or _USUAL_MOST_THEMES, count or f"up to {_USUAL_MOST_THEMES}"
    listed = {"themes": {**_THEMES, "maxItems": 2 * most}}  # a small model would name one for each text
    fields = requesting.for_ask(**given, schema={"properties": listed, "required": ["themes"]})
    find, merge = (f"{prompt}\n\n{each.format(how_many)}\n".lstrip() for each in (_FIND, _MERGE))
    room = requesting.room(max(find, merge, key=size), fields, limit)
    if not (prompts := [find + each for each in _lists(_sample(requesting.as_texts("themes", texts)), room)]):
        raise CallError("there are no texts to find themes in", "fail_row")
    if len(prompts) > 1:  # each part's themes in turn, for as many as fit
        parts = _in_turn(*ask_all(prompts, **fields | {"validate": None}))
        lists = _lists([f"{each['theme']}: {each['description']}" for each in parts], room)
        prompts = [merge + each for each in lists[:1]]
    found: dict[str, dict[str, str]] = {}
    for each in chain.from_iterable(ask_all(prompts, **fields)):
        if (name := " ".join(each["theme"].split())).casefold() not in ("", _OTHER["name"]):
            found.setdefault(name.casefold(), {"name": name, "description": each["description"]})
    if not found:
        raise CallError("the model named no theme; say in the prompt what to look for", "fail_row")
    return [{"theme": each["name"], **each} for each in (*list(found.values())[:most], _OTHER)]


requesting.tell_plan(find_themes, lambda prompt: [{"theme": "n" * 20, "description": "d" * 100}] * 10)


def _lists(texts: list[str], room: int) -> list[str]:
    """The starts of the texts, one to a line, in lists that each fit a request."""
    lists = list[str]()
    for text in texts:
        line = "\n- " + " ".join(text.split()).encode(errors="replace")[: room // 4].decode(errors="ignore")
        if not lists or size(lists[-1] + line) > room:
            lists.append("")
        lists[-1] += line
    return lists[:_MOST_REQUESTS]


def _sample(texts: list[str]) -> list[str]:
    """Texts drawn by their hash, which show what is common, in turn with texts of mostly new words."""
    starts = {text.strip()[:_MOST_OF_A_TEXT] for text in texts} - {""}
    drawn = sorted(starts, key=lambda text: (zlib.crc32(text.encode(errors="replace")), text))
    unusual, seen = list[str](), set[str]()
    for text in drawn:
        words = set(_WORD.findall(text.casefold()))
        if len(words - seen) * 2 > len(words):
            unusual.append(text)
            seen |= words
    return list(dict.fromkeys(_in_turn(unusual, drawn[:_MOST_TEXTS])))[:_MOST_TEXTS]


def _in_turn(*lists: list[Any]) -> list[Any]:
    return list(filter(None, chain.from_iterable(zip_longest(*lists))))
