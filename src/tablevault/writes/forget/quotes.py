"""Tell whether free text, such as an error or a reason, quotes a forgotten row."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.store.instances import Instance
from tablevault.store.tombstones import ERASED, key_part, keys_at
from tablevault.values.column import Rows
from tablevault.values.dtypes import categories
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact
from tablevault.values.records import Mutable
from tablevault.writes.forget.losses import Loss, Losses

_WIDTHS = (32, 70, 400)
"""A message may quote only the start of a value. The shortest start that no kept row shares is looked for."""
_SHORTEST_TEXT, _SHORTEST_NUMBER = 4, 6


class Quotes(Mutable, dict=True):
    keys: set[str] = set()
    texts: set[str] = set()
    """Values, or their starts, that only the lost rows have."""
    short: set[str] = set()
    """Keys and positions that are too short to mean the row anywhere but in an error."""
    values: set[str] = set()
    """Every short value of a lost cell, which a list of categories may still have."""

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [_pattern(each) for each in (self.keys, self.keys | self.texts, self.short)]

    def has_key(self, text: str) -> bool:
        return bool(self._patterns[0].search(text))

    def has_text(self, text: str) -> bool:
        return bool(self._patterns[1].search(text))

    def in_error(self, text: str) -> bool:
        return self.has_text(text) or bool(self._patterns[2].search(text))

    def has_value(self, text: str) -> bool:
        return text[: _WIDTHS[-1]] in self.values or text in self.values

    def without(self, text: str) -> str:
        """With each quote, and any word that it runs into, replaced."""
        return re.sub(f"(?:{self._patterns[1].pattern})\\w*", lambda _: ERASED, text, flags=re.IGNORECASE)

    def add_key(self, key: Sequence[Any]) -> None:
        if len(key) > 1:
            self.keys.add(repr(tuple(key))[: _WIDTHS[1]])
        elif is_telling(text := key_part(key[0])):
            self.keys.update([text, text[: _WIDTHS[1]]])
        elif text:
            self.short.add(text)
        self.values.update(map(key_part, key))

    def with_messages(self, errors: Iterable[str]) -> "Quotes":
        return self.but(texts=self.texts | {e[: _WIDTHS[-1]] for e in errors if len(e) >= _WIDTHS[0]})


def is_telling(text: str) -> bool:
    has_letters = any(map(str.isalpha, text))
    return len(text.strip()) >= (_SHORTEST_TEXT if has_letters else _SHORTEST_NUMBER)


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Each as it is, and as Python and JSON write it. One that was not cut short must be whole words."""
    choices = dict.fromkeys(
        re.escape(form) + ("" if len(text) in _WIDTHS else "(?![A-Za-z0-9])")
        for text in sorted(texts, key=len, reverse=True)
        for form in (text, repr(text)[1:-1], json.dumps(text)[1:-1])
    )
    return re.compile(f"(?<![A-Za-z0-9])(?:{'|'.join(choices) or '(?!)'})", re.IGNORECASE)


def find_quotes(losses: Losses, keys: Iterable[Sequence[Any]]) -> Quotes:
    quotes, seen = Quotes(), set[tuple[object, ...]]()
    texts: dict[tuple[str, str], set[str]] = defaultdict(set)
    newest: dict[tuple[str, str], Instance] = {}
    for key in keys:
        quotes.add_key(key)
    for name, loss in losses.of.items():
        instance = losses.live[name]
        info, rows = instance.info, loss.dropped
        for cells in map(instance.stored, loss.erased):
            if categories(cells.blank.pandas):
                quotes.values.update(key_part(v) for (v,) in keys_at([cells], loss.erased[cells.info.name]))
        is_emptied = len(rows) == info.rows and loss.by_column and info.table_id not in losses.covered
        whole = (*(each.checksum for each in info.schema), rows.tobytes())
        if not len(rows) or is_emptied or whole in seen:
            continue
        seen.add(whole)
        if not info.primary_key:
            quotes.short.update(map(str, rows.tolist()))
        for key in keys_at(instance.stored_key(), rows) if info.primary_key else ():
            if info.table_id in losses.covered or len(key) > 1:
                quotes.add_key(key)
        for column in info.schema:
            newest[place := (info.table_id, column.name)] = instance
            cells = instance.stored(column.name)
            if column.encoding != "vector" and (state := (place, cells.identity(rows))) not in seen:
                seen.add(state)
                for (cell,) in keys_at([cells], rows):
                    texts[place].update(text[: _WIDTHS[-1]] for text in _texts_in(cell))
    found = set().union(*texts.values())
    quotes.values |= found
    starts = {text[:width] for text in found if is_telling(text) for width in _WIDTHS}
    covered = (text for place in texts if place[0] in losses.covered for text in texts[place])
    own = {text[:width] for text in covered for width in _WIDTHS}
    for place, instance in newest.items():
        if any(map(is_telling, texts[place])):
            loss = losses.of[instance.info.id]
            # A lost cell that repeats the rows' own text does not show that it is anyone else's.
            for rows, some in ((loss.with_spared(place[1:]), own), (loss.dropped, starts - own)):
                starts -= _shared(instance, place[1], rows, some & starts) if some & starts else set()
    for text in found:
        quotes.texts.update([text[:width] for width in _WIDTHS if text[:width] in starts][:1])
    return quotes


def quoting_columns(losses: Losses, quotes: Quotes, instance: Instance) -> list[str]:
    """Its ingested columns in which a kept row has a key of the lost rows, or a text of theirs alone."""
    dropped, texts = losses.of.get(instance.info.id, Loss()).dropped, quotes.keys | quotes.texts
    names = instance.info.given_columns if texts and instance.info.external else ()
    return [name for name in names if _shared(instance, name, dropped, texts)]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif type(value) is Artifact:
        yield value.name
    elif value is not None and not isinstance(value, bool | np.ndarray):
        yield key_part(value)


def _shared(instance: Instance, name: str, dropped: Rows, starts: set[str]) -> set[str]:
    """The starts that a kept row has too, such as a label."""
    column, found, first = instance.stored(name), set[str](), 0
    if column.info.encoding == "vector":
        return found
    wanted = pa.array([each.encode(errors="replace").decode() for each in starts], pa.large_string())
    for cells in column.slices():
        kept = cells.take(np.flatnonzero(~np.isin(first + np.arange(len(cells)), dropped)))
        first += len(cells)
        if kept.encoding == "plain" and kept.array.type in (pa.large_string(), pa.int64()):
            for width in _WIDTHS:
                cut = pc.utf8_slice_codeunits(kept.array.cast(pa.large_string()), 0, width)
                found.update(cut.filter(pc.is_in(cut, wanted)).unique().to_pylist())
        else:
            texts = (text for value in kept.values() for text in _texts_in(value))
            found |= starts.intersection(text[:width] for text in texts for width in _WIDTHS)
    return found
