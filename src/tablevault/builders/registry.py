"""Find builder types, built in or added by installed packages, and give the JSON Schema of their files."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tablevault.builders.spec import BuilderSpec
from tablevault.errors import FieldError, suggest

GROUP = "tablevault.builders"
_WITHOUT_MODEL = ("IndexBuilder", "ColumnBuilder", "SQLBuilder", "CopyBuilder")

# Named as a plug-in names them, but here too: they must work from a source tree with no metadata.
_BUILT_IN = {
    **{name: f"tablevault.builders.types:{name}" for name in _WITHOUT_MODEL},
    "LLMBuilder": "tablevault.models.chat:LLMBuilder",
    "EmbeddingBuilder": "tablevault.models.embedding:EmbeddingBuilder",
}
_REFERENCE = {"type": "string", "pattern": "<<|~\\w+~"}


def type_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=GROUP).names)]))


def builder_type(name: object) -> type[BuilderSpec]:
    path = _BUILT_IN.get(str(name))
    found = [EntryPoint(str(name), path, GROUP)] if path else list(entry_points(group=GROUP, name=str(name)))
    if not found:
        raise FieldError(f'there is no builder type "{name}".{suggest(name, type_names())}', "builder_type")
    described = f'the builder type "{name}" ({found[0].value})'
    try:
        kind = found[0].load()
    except Exception as error:
        raise FieldError(f"{described} failed to load: {error!r}", "builder_type") from error
    if not (isinstance(kind, type) and issubclass(kind, BuilderSpec)):
        raise FieldError(f"{described} is not a BuilderSpec", "builder_type")
    return kind


def builder_schema() -> dict[str, Any]:
    """The schema of every installed builder type."""
    names = type_names()
    cases, definitions = [], dict[str, Any]()
    for name in names:
        schema = builder_type(name).model_json_schema()
        definitions |= schema.pop("$defs", {})
        fields = {field: _as_written(part) for field, part in schema["properties"].items()}
        schema["properties"] = {**fields, "n_threads": fields["nthreads"], "builder_type": {"const": name}}
        is_this_type = {"properties": {"builder_type": {"const": name}}, "required": ["builder_type"]}
        cases.append({"if": is_this_type, "then": schema})
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "TableVault builder"}
    typed = {"type": "object", "properties": {"builder_type": {"enum": names}}, "required": ["builder_type"]}
    return {**heading, **typed, "allOf": cases, "$defs": definitions}


def _as_written(part: dict[str, Any]) -> dict[str, Any]:
    """A field may be a reference or left empty, and a list of names may be one name."""
    notes = {key: value for key, value in part.items() if key in ("description", "default")}
    rule = {key: value for key, value in part.items() if key not in (*notes, "title")}
    single = [rule["items"]] if rule.get("type") == "array" and rule["items"].get("type") == "string" else []
    return {**notes, "anyOf": [rule, *single, _REFERENCE, *([{"type": "null"}] if "default" in part else [])]}
