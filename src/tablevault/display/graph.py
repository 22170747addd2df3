"""Lay out the lineage graph: sources on the left, and what is made from them to the right."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean

from tablevault.values.records import Record

NODE_WIDTH, NODE_HEIGHT = 150, 58
_LETTER_WIDTH, _PADDING = 8.5, 28
_GAP_X, _GAP_Y, _MARGIN = 64, 18, 4

_Slot = tuple[str, ...]
"""A table, as `(name,)`, or the lane that a source's edges take through a layer, as `(name, "")`."""


class Drawing(Record, frozen=True):
    width: int
    height: int
    boxes: dict[str, tuple[int, int, int]]
    """Each table's left, top and width: enough for the longest name in its layer, so that none is cut."""
    paths: dict[tuple[str, str], str]
    """The SVG path of each edge, by source and target."""


def draw(tables: Sequence[str], edges: Iterable[tuple[str, str]]) -> Drawing:
    sources: dict[str, list[str]] = {name: [] for name in tables}
    for source, target in dict.fromkeys(edges):
        if source != target and source in sources and target in sources:
            sources[target].append(source)
    depths = _depths(sources)
    layers: list[dict[_Slot, list[_Slot]]] = [{} for _ in range(max(depths.values(), default=0) + 1)]
    for name in tables:
        layers[depths[name]][name,] = []
    routes: dict[tuple[str, str], list[_Slot]] = {}
    for target in tables:
        for source in sources[target]:
            lanes: list[_Slot] = [(source, "")] * (depths[target] - depths[source] - 1)
            route = routes[source, target] = [(source,), *lanes, (target,)]
            if depths[source] < depths[target]:
                for depth, (before, slot) in enumerate(pairwise(route), depths[source] + 1):
                    layers[depth].setdefault(slot, []).append(before)
    middles, height = _stack(layers)
    longest_names = [max((len(slot[0]) for slot in layer if len(slot) == 1), default=0) for layer in layers]
    widths = [max(NODE_WIDTH, int(letters * _LETTER_WIDTH) + _PADDING) for letters in longest_names]
    lefts = list(accumulate((width + _GAP_X for width in widths), initial=_MARGIN))
    paths = {}
    for (source, target), route in routes.items():
        places = [*range(depths[source], depths[source] + len(route) - 1), depths[target]]
        stops = [(lefts[at], widths[at], middles[at][slot]) for at, slot in zip(places, route, strict=True)]
        paths[source, target] = _path(stops)
    tops = {name: middles[at][name,] - NODE_HEIGHT // 2 for name, at in depths.items()}
    boxes = {name: (lefts[at], tops[name], widths[at]) for name, at in depths.items()}
    return Drawing(lefts[-1] - _GAP_X + _MARGIN, height, boxes, paths)


def _depths(sources: dict[str, list[str]]) -> dict[str, int]:
    """The longest path to each table. Tables may read each other's earlier instances, so there are cycles."""
    depths: dict[str, int] = {}
    while waiting := [name for name in sources if name not in depths]:
        ready = [name for name in waiting if all(source in depths for source in sources[name])]
        for name in ready or waiting[:1]:
            depths[name] = 1 + max((depths.get(source, -1) for source in sources[name]), default=-1)
    return depths


def _stack(layers: list[dict[_Slot, list[_Slot]]]) -> tuple[list[dict[_Slot, int]], int]:
    """The height of each slot's middle, with slots ordered by their sources so that few edges cross."""
    read = {before for layer in layers[1:2] for befores in layer.values() for before in befores}
    middles: list[dict[_Slot, int]] = []
    height = 0
    for layer in layers:
        preferred_heights = {
            slot: fmean(middles[-1][each] for each in befores) if befores else float(slot not in read)
            for slot, befores in layer.items()
        }
        placed, top = {}, _MARGIN
        for slot in sorted(layer, key=preferred_heights.__getitem__):
            size = NODE_HEIGHT if len(slot) == 1 else 0
            placed[slot] = top + size // 2
            top += size + _GAP_Y
        middles.append(placed)
        height = max(height, top - _GAP_Y + _MARGIN)
    return middles, height


def _path(stops: list[tuple[int, int, int]]) -> str:
    """Each stop is a slot's left edge, width and middle."""
    parts: list[str] = []
    for (left, width, y), (next_left, _, next_y) in pairwise(stops):
        right = left + width
        parts.append(f"{'L' if parts else 'M'}{right},{y}")
        parts.append(f"C{right + _GAP_X // 2},{y} {next_left - _GAP_X // 2},{next_y} {next_left},{next_y}")
    return " ".join(parts)
