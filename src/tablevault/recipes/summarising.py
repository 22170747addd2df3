"""`summarise`: one text from any number of texts, by a tree of requests that follows their content."""

import zlib
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from tablevault import Recipe
from tablevault.plugins import CallError
from tablevault.recipes import requesting
from tablevault.recipes.requesting import AskAll, ask_each, size

_PROMPT = "Summarise the text."
_PART = "This is one part of a longer text. Write brief notes on it, with all that the task needs.\n\n"
_NOTES = "These are notes on the parts of the text, in order.\n\n"
_BETWEEN = "\n\n"
_OF_THE_ANSWER = ("schema", "choices", "examples", "validate")
_RANKED_ITEMS = 4


class _Item(NamedTuple):
    text: str
    rank: list[int]
    """Of the gap before it. Notes keep their first item's, so new notes do not move the level above."""


def summarise(items: str, *, prompt: str = "", **fields: Any) -> Recipe:
    """A column with one text for this row's text, or list of texts, of any length.

    `items` names that cell, as `"{tickets}"` does. What does not fit one request is summed up in parts, and
    then those are. `fields` are `llm`'s, and `max_input_tokens`. Only the last answer is shaped and checked.
    """
    return requesting.recipe("summarise", summarise_items, {"items": items, "prompt": prompt}, fields)


def summarise_items(items: Any, prompt: str = "", ask_all: AskAll = ask_each, **given: Any) -> Any:
    """The function behind `summarise`."""
    limit = given.pop("max_input_tokens", None)
    fields, task, notes_are = requesting.for_ask(**given), f"{prompt or _PROMPT}\n\n", ""
    for_notes = {name: each for name, each in fields.items() if name not in _OF_THE_ANSWER}
    room = requesting.room(task + _PART, fields, limit)
    texts = requesting.as_texts("summarise", items)
    texts = [piece for text in texts for piece in requesting.pieces(text, room - len(_BETWEEN))]
    hashes = [zlib.crc32(text.encode(errors="replace")) for text in texts]
    # The items that follow count only between equal items.
    level = [_Item(text, hashes[at : at + _RANKED_ITEMS]) for at, text in enumerate(texts)]
    while len(groups := list(_groups(level, room))) > 1:
        # Short notes that are alone in their group go up as they are.
        asked = [at for at, g in enumerate(groups) if not notes_are or len(g) > 1 or _size(g) > room // 2]
        answers = ask_all([task + _PART + _joined(groups[at]) for at in asked], **for_notes)
        level, notes_are = [group[0] for group in groups], _NOTES
        for at, notes in zip(asked, answers, strict=True):
            level[at] = _checked_notes(notes, groups[at], room)
    return ask_all([task + notes_are + _joined(level)], **fields)[0] if level else None


requesting.tell_plan(summarise_items, lambda prompt: "n" * min(len(prompt.split(_PART)[-1]) // 4, 1000))


def _checked_notes(text: str, group: list[_Item], room: int) -> _Item:
    """Notes are short enough to share a request, or else well below what they sum up. So a tree ends."""
    if not text.strip():
        raise CallError("the model gave empty notes on one part, which would be lost", "fail_row")
    if _size([notes := _Item(text, group[0].rank)]) > max(room // 2, _size(group) * 3 // 4):
        why = f"the model's summaries do not shrink: it wrote {size(text):,} bytes on {_size(group):,}"
        raise CallError(f"{why}. Ask for shorter ones in the prompt, or raise max_input_tokens", "fail_row")
    return notes


def _joined(items: list[_Item]) -> str:
    return _BETWEEN.join(each.text for each in items)


def _size(items: list[_Item]) -> int:
    return sum(size(each.text) + len(_BETWEEN) for each in items)


def _groups(items: list[_Item], most: int) -> Iterator[list[_Item]]:
    """Cut at the gap of lowest rank until each run fits, so that a new item changes one run or two."""
    ends, runs = [0, *accumulate(_size([each]) for each in items)], [(0, len(items))]
    while runs:
        first, last = runs.pop()
        if ends[last] - ends[first] <= most:
            yield items[first:last]
            continue
        lowest = min(each.rank for each in items[first + 1 : last])
        gaps = [at for at in range(first + 1, last) if items[at].rank == lowest]
        cut = max((at for at in gaps if ends[at] - ends[first] <= most), default=gaps[0])
        runs += [(cut, last), (first, cut)]
