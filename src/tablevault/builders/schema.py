"""A JSON Schema of builder files, with which editors complete and check them."""

from typing import Any

from tablevault.builders.registry import builder_type, type_names

_REFERENCE = {"type": "string", "pattern": "<<|~\\w+~"}


def builder_schema() -> dict[str, Any]:
    """The schema of every installed builder type."""
    names = type_names()
    cases, definitions = [], dict[str, Any]()
    for name in names:
        schema = builder_type(name).model_json_schema()
        definitions |= schema.pop("$defs", {})
        fields = {field: _as_written(part) for field, part in schema["properties"].items()}
        schema["properties"] = {**fields, "n_threads": fields["nthreads"], "builder_type": {"const": name}}
        cases.append(
            {
                "if": {"properties": {"builder_type": {"const": name}}, "required": ["builder_type"]},
                "then": schema,
            }
        )
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "TableVault builder",
        "type": "object",
        "properties": {"builder_type": {"enum": names}},
        "required": ["builder_type"],
        "allOf": cases,
        "$defs": definitions,
    }


def _as_written(part: dict[str, Any]) -> dict[str, Any]:
    """A field may be a reference or left empty, and a list of names may be one name."""
    notes = {key: value for key, value in part.items() if key in ("description", "default")}
    rule = {key: value for key, value in part.items() if key not in (*notes, "title")}
    single = [rule["items"]] if rule.get("type") == "array" and rule["items"].get("type") == "string" else []
    return {**notes, "anyOf": [rule, *single, _REFERENCE, *([{"type": "null"}] if "default" in part else [])]}
