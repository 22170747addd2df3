"""`extract`: records from a text of any length, each with a quote that is really there."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

from tablevault import ArgumentError, Recipe, ask
from tablevault.plugins import CallError, record_detail
from tablevault.recipes import requesting
from tablevault.recipes.quotes import Passage
from tablevault.recipes.requesting import AskAll, Fields, ask_each, checked, size

Record = dict[str, Any]

_INSTRUCTION = "List the records in the text below, in order. Copy each quote from the text word for word."
_NOT_THERE = (
    "That answer was rejected: these quotes are not in the text: {}\n\n"
    "Answer again with all the records. Copy each quote exactly, or leave its record out."
)
_MOST_TOKENS = 8000
"""An answer grows with its passage, and a model's limit on answers is far below its context."""
_MOST_OVERLAP = 1000
_BETWEEN_PAGES = "\n\n"
_PLACE = ("start", "end", "page")


def extract(text: str, *, schema: Any = None, prompt: str = "", **fields: Any) -> Recipe:
    """A column of lists of records, each with the fields of `schema`, and `quote`, `start` and `end`.

    `text` names this row's text, as `"{text}"` does, or its list of pages, which gives each record a `page`.
    An invented quote is sent back once, and then left out. `fields` are `llm`'s, and `max_input_tokens`.
    """
    one = checked("extract", {"model": fields.get("model"), "schema": schema})
    if not isinstance(one.get("schema"), str):  # a reference is checked when it is read
        _answer_schema(one.get("schema"))
    if "validate" in one:  # the type's own validators, for a list of its records
        (fits,) = checked("extract", {"model": one["model"], "schema": list[schema]})["validate"]
        fits = fits if "quote" in one["schema"].get("properties", ()) else partial(without_quotes, fits)
        fields["validate"] = [fits, *filter(None, [fields.get("validate")])]
    own = {"text": text, "schema": one.get("schema"), "prompt": prompt}
    return requesting.recipe("extract", extract_records, own, fields, "choices")


def extract_records(text: Any, prompt: str = "", ask_all: AskAll = ask_each, **given: Any) -> list[Record]:
    """The function behind `extract`."""
    limit = given.pop("max_input_tokens", None)
    fields = requesting.for_ask(**given) | {"schema": _answer_schema(given.get("schema"))}
    lead, pages = f"{prompt or ''}\n\n{_INSTRUCTION}\n\n".lstrip(), requesting.as_texts("extract", text)
    room = requesting.room(lead, fields, limit, _MOST_TOKENS)
    passages = list(_passages(_BETWEEN_PAGES.join(filter(None, pages)), room))
    answers = ask_all([lead + each for _, each in passages], **fields)
    records, left_out, read = list[Record](), 0, zip(passages, answers, strict=True)
    for found, invented in requesting.at_once(lambda each: _verified(lead, fields, *each), read):
        records, left_out = _merged(records, found), left_out + invented
    if left_out:
        record_detail(tallies={"records left out, as their quotes are not in the text": left_out})
    if isinstance(text, list):
        ends = list(accumulate(len(page) + len(_BETWEEN_PAGES) if page else 0 for page in pages))
        records = [{**each, "page": bisect_right(ends, each["start"]) + 1} for each in records]
    return sorted(records, key=lambda record: record["start"])


requesting.tell_plan(extract_records, lambda prompt: [])


def without_quotes(validate: Any, records: list[Record]) -> Any:
    return validate([{name: each[name] for name in each if name != "quote"} for each in records])


def _answer_schema(schema: Any) -> dict[str, Any]:
    record = dict(schema) if isinstance(schema, Mapping) else {"properties": {}}
    defined = {name: record.pop(name) for name in ("$defs", "definitions") if name in record}
    if "$ref" in record:  # as Pydantic writes a model that refers to itself
        record = defined.get("$defs", {}).get(record["$ref"].rpartition("/")[2], {})
    if not isinstance(properties := record.get("properties"), Mapping):
        raise ArgumentError("extract(): schema describes one record, as an object with properties.")
    for name in properties.keys() & _PLACE:
        raise ArgumentError(f'extract(): "{name}" says where a quote is; give that field another name.')
    properties = {**properties, "quote": {**properties.get("quote", {}), "type": "string"}}
    required = list(dict.fromkeys([*record.get("required", ()), "quote"]))
    record = {**record, "type": "object", "properties": properties, "required": required}
    records = {"records": {"type": "array", "items": record}}
    return {"type": "object", "properties": records, "required": ["records"], **defined}


def _passages(text: str, most: int) -> Iterator[tuple[int, str]]:
    """Each repeats the last words before it, so that a record across an edge is whole in one of them."""
    overlap, end = 0 if size(text) <= most else min(most // 4, _MOST_OVERLAP), 0
    for piece in requesting.pieces(text, most - overlap):
        start = text.index(piece, end)
        before, end = text[max(start - overlap, 0) : start], start + len(piece)
        while size(before) > overlap:
            before = before[len(before) // 8 + 1 :]
        if len(before) < start:
            before = re.sub(r"^\S{0,40}\s+", "", before)
        yield start - len(before), before + piece


def _verified(lead: str, fields: Fields, passage: tuple[int, str], answer: Any) -> tuple[list[Record], int]:
    """One passage's records, and how many were left out."""
    offset, text = passage
    found, invented = _placed(answer, offset, text)
    if not invented:
        return found, 0
    as_json = partial(json.dumps, ensure_ascii=False)
    turns = [
        {"role": "user", "content": lead + text},
        {"role": "assistant", "content": as_json({"records": answer})},
        {"role": "user", "content": _NOT_THERE.format(as_json(invented))},
    ]
    try:
        again, still = _placed(ask(turns, **fields), offset, text)
    except CallError as error:
        if error.then != "fail_row":  # another try may mend it, and would replay all the rest
            raise
        again, still = [], []
    records = _merged(found, again)
    return records, max(len(still), len(invented) + len(found) - len(records))


def _placed(answer: list[Record], offset: int, text: str) -> tuple[list[Record], list[str]]:
    """The records with the text's own words and their places, and the quotes that are not there."""
    passage, records, invented = Passage(text), list[Record](), []
    for given in answer:
        if (span := passage.place(given["quote"])) is None:
            invented.append(given["quote"])
            continue
        record = {**given, "quote": text[slice(*span)], "start": offset + span[0], "end": offset + span[1]}
        if record not in records:
            records.append(record)
    return records, invented


def _merged(earlier: list[Record], later: list[Record]) -> list[Record]:
    """Two readings of some of the same text. Records whose quotes overlap are paired, the most alike first.

    Of a pair, the one with the longer quote stays, since a passage's edge may have cut the other.
    """
    first = min((each["start"] for each in later), default=float("inf"))
    pairs = [
        (sum(old.get(name) != value for name, value in new.items()), old_at, new_at)
        for old_at, old in enumerate(earlier)
        if old["end"] > first
        for new_at, new in enumerate(later)
        if old["start"] < new["end"] and new["start"] < old["end"]
    ]
    records, unpaired, paired = list(earlier), dict(enumerate(later)), set[int]()
    for _, old_at, new_at in sorted(pairs):
        if old_at not in paired and new_at in unpaired:
            paired.add(old_at)
            records[old_at] = max(records[old_at], unpaired.pop(new_at), key=lambda each: len(each["quote"]))
    return [*records, *unpaired.values()]
