"""The categories of a column that came from pandas, which its `pandas` hint lists."""

from collections.abc import Callable
from typing import Any

from tablevault.values import tagged

_LISTED = "category:"


def categories(hint: str) -> list[Any]:
    return tagged.decode(hint.removeprefix(_LISTED).encode())[0] if hint.startswith(_LISTED) else []


def without_categories(hint: str, is_gone: Callable[[Any], bool]) -> str:
    if not any(map(is_gone, categories(hint))):
        return hint
    listed, is_ordered = tagged.decode(hint.removeprefix(_LISTED).encode())
    return _LISTED + tagged.encode([[each for each in listed if not is_gone(each)], is_ordered]).decode()
