"""Print results. Whatever comes from a vault is printed as text, never as markup or escapes."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tablevault.values.wording import UNSAFE, visible

if TYPE_CHECKING:
    from tablevault.vault import TableVault


def say(text: object) -> None:
    print(visible(str(text)), flush=True)


def plain_data(value: Any) -> Any:
    """A value in JSON's own types. A dataframe is a list of rows, and a Series a list."""
    import pandas as pd

    from tablevault.values.text import as_json

    if isinstance(value, pd.DataFrame):
        columns = [plain_data(series) for _, series in value.items()]
        return [dict(zip(value.columns, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(value, pd.Series):
        return as_json(value.astype(object).where(value.notna(), None).tolist())
    return as_json(value)


def say_json(value: Any) -> None:
    print(_json_text(value))


def say_json_list(pieces: Iterable[Any]) -> None:
    """As `say_json`, for one list that comes in pieces."""
    has_items = False
    for piece in pieces:
        if items := _json_text(piece)[2:-2]:
            print(",\n" if has_items else "[\n", items, sep="", end="")
            has_items = True
    print("\n]" if has_items else "[]")


def _json_text(value: Any) -> str:
    text = json.dumps(plain_data(value), ensure_ascii=False, indent=2)
    return UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say_yaml(value: Any) -> None:
    from ruamel.yaml import YAML

    yaml, out = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.dump(value, out)
    say(out.getvalue().rstrip("\n"))


def say_result(result: Any, as_json: bool) -> None:
    """Print a result object: its `str`, or its `to_dict()` as JSON."""
    if as_json:
        say_json(result.to_dict())
    else:
        say(result)


def say_names(names: Sequence[str], as_json: bool) -> None:
    if as_json:
        say_json(names)
    elif names:
        say("\n".join(names))


def say_done(tv: "TableVault", process_id: str, line: str, as_json: bool) -> None:
    """The outcome of a write that makes no call."""
    if as_json:
        say_json(tv.get_process(process_id).to_dict())
    else:
        say("; ".join([line, *tv.get_process(process_id).notes]))


def say_executed(tv: "TableVault", process_id: str, as_json: bool) -> None:
    """The summary of an execution, unless the vault has just shown it on the same screen."""
    from tablevault.progress import is_watched

    process = tv.get_process(process_id)
    if as_json:
        say_json(process.to_dict())
    elif not (is_watched() and sys.stdout.isatty()):
        say(process.summary())
