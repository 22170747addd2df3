"""Read and write records as `description.yaml` files."""

import io
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tablevault.errors import FormatError
from tablevault.store.records import Record

R = TypeVar("R", bound=Record)


def to_yaml(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.allow_unicode = True
    yaml.width = 1_000_000
    yaml.representer.sort_base_mapping_type_on_output = False
    out = io.StringIO()
    yaml.dump(data, out)
    return out.getvalue()


def dump(record: Record) -> bytes:
    return to_yaml(record.to_dict()).encode()


def load_raw(path: Path) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(path.read_text("utf-8"))
    except (YAMLError, UnicodeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def load(path: Path, kind: type[R]) -> R:
    try:
        return msgspec.convert(load_raw(path), kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
