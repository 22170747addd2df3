"""Check a JSON Schema, and reshape it into what structured output accepts."""

import copy
import json
import re
from collections.abc import Iterator
from datetime import date
from functools import partial
from typing import Any

Schema = dict[str, Any]

ANSWER = "answer"
"""The property that holds an answer which is not an object: providers want an object at the root."""

_NAMED = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_BEYOND_STRICT = frozenset(
    {"allOf", "not", "if", "patternProperties", "dependentSchemas", "dependentRequired", "prefixItems"}
)
_LOCAL_ONLY = ("default", "discriminator", "uniqueItems", "minProperties", "maxProperties", "contains")
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_DEFINED = "#/$defs/"

# The offset is optional, as Pydantic gives these formats to naive times too.
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_AMOUNT = r"\d+([.,]\d+)?"
_DURATION = r"-?P(?=.)(#Y)?(#M)?(#W)?(#D)?(T(?=.)(#H)?(#M)?(#S)?)?".replace("#", _AMOUNT)
_SCHEME = r"[A-Za-z][A-Za-z\d+.-]*:"
_URI = r"([\w.~:/?#\[\]@!$&'()*+,;=-]|%[\dA-Fa-f]{2})*"
_IRI = r'[^\x00-\x20<>"{}|\\^`]*'
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_POINTER = r"(/([^/~]|~[01])*)*"
_FORMAT_PATTERNS = {
    "date-time": rf"\d{{4}}-\d\d-\d\d[Tt ]{_TIME}",
    "time": _TIME,
    "duration": _DURATION,
    "uri": _SCHEME + _URI,
    "uri-reference": _URI,
    "iri": _SCHEME + _IRI,
    "iri-reference": _IRI,
    "hostname": rf"(?=.{{1,254}}$){_LABEL}(\.{_LABEL})*\.?",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}


def parts(schema: Any) -> Iterator[Schema]:
    """The schema and every schema within it."""
    if not isinstance(schema, dict):
        return
    inner = [each for name in _NAMED for each in schema.get(name, {}).values()]
    inner += [each for name in _LISTED for each in schema.get(name, ())]
    inner += [schema.get(name) for name in _SINGLE]
    yield schema
    for each in inner:
        yield from parts(each)


def validator_of(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator, FormatChecker, validators
    from referencing import Registry

    checker = FormatChecker(())
    checker.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)
    # jsonschema passes any text for the formats whose optional packages are absent, so we check those.
    for name in _FORMAT_PATTERNS:
        checker.checks(name, ValueError)(partial(_has_format, name))
    kind = validators.validator_for(schema, Draft202012Validator)
    return kind(schema, format_checker=checker, registry=Registry())  # it fetches nothing


def _has_format(name: str, value: Any) -> bool:
    if not isinstance(value, str):
        return True
    if not re.fullmatch(_FORMAT_PATTERNS[name], value, re.ASCII):
        return False
    return name != "date-time" or bool(date.fromisoformat(value[:10]))


def check(schema: Schema) -> None:
    """Raises `ValueError` unless answers can be validated against `schema`."""
    from jsonschema import SchemaError

    try:
        json.dumps(schema, allow_nan=False)
        validator_of(schema).check_schema(schema)
        _check_references(schema)
    except SchemaError as error:
        raise ValueError(f"it is not a JSON Schema: at {error.json_path}, {error.message}") from None
    except (AttributeError, TypeError) as error:  # an older draft leaves newer keywords unchecked
        raise ValueError(f"it is not a JSON Schema: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not schema.keys() & {"type", "properties", "enum", "const", "$ref", *_LISTED}:
        raise ValueError("it allows any answer; write {type: object, properties: {NAME: {type: string}}}")


def _check_references(schema: Schema) -> None:
    """Each must lead somewhere, and may come back to itself only by way of a property or an item."""
    sound: set[int] = set()

    def follow(part: Any, path: frozenset[str]) -> None:
        if not isinstance(part, dict) or id(part) in sound:
            return
        if "$ref" in part:
            reference = part["$ref"]
            if (found := target(schema, reference)) is None:
                raise ValueError(f'$ref "{reference}" must point to a part of this schema')
            if reference in path:
                raise ValueError(f'$ref "{reference}" leads back to itself, so no answer can be checked')
            follow(found, path | {reference})
        listed = [each for name in ("anyOf", "oneOf", "allOf") for each in part.get(name, ())]
        single = [part.get(name) for name in ("not", "if", "then", "else")]
        for each in (*listed, *single, *part.get("dependentSchemas", {}).values()):
            follow(each, path)
        sound.add(id(part))

    for part in parts(schema):
        follow(part, frozenset())


def target(schema: Schema, reference: str) -> Schema | None:
    start, *steps = reference.split("/")
    found: Any = schema if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(at): each for at, each in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def unfolded(schema: Schema) -> Schema:
    """With a `$ref` at the root written out, as Pydantic leaves one for a recursive model."""
    if "$ref" not in schema:
        return schema
    rest = {name: value for name, value in schema.items() if name != "$ref"}
    return {**copy.deepcopy(target(schema, schema["$ref"]) or {}), **rest}


def is_object(schema: Schema) -> bool:
    return bool(schema.get("type", "object" if "properties" in schema else None) == "object")


def as_object(schema: Schema) -> Schema:
    """A copy with an object at its root, and no part shared between two places."""
    result: Schema = json.loads(json.dumps(unfolded(schema)))
    result.pop("$schema", None)
    if is_object(result):
        return {"type": "object", **result}
    for part in parts(result):
        if not part.get("$ref", _DEFINED).startswith(_DEFINED):
            part["$ref"] = f"#/properties/{ANSWER}{part['$ref'][1:]}"
    defined = {"$defs": result.pop("$defs")} if "$defs" in result else {}
    return {"type": "object", "properties": {ANSWER: result}, "required": [ANSWER], **defined}


def can_be_strict(schema: Schema) -> bool:
    """Whether closing its objects keeps its meaning. A free-form dict would come back empty."""
    for part in parts(schema):
        kinds = part.get("type", ())
        is_typed = bool(part.keys() & {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf"})
        is_open = "object" in kinds and not part.get("properties")
        is_loose = "array" in kinds and not isinstance(part.get("items"), dict)
        if not is_typed or is_open or is_loose or part.get("additionalProperties") not in (None, False):
            return False
        if part.keys() & _BEYOND_STRICT or not part.get("$ref", _DEFINED).startswith(_DEFINED):
            return False
        if not all(isinstance(each, dict) for each in part.get("properties", {}).values()):
            return False
        if not set(part.get("required", ())) <= set(part.get("properties", ())):
            return False
    return True


def is_recursive(schema: Schema) -> bool:
    def loops(part: Schema, path: frozenset[str]) -> bool:
        references = {each["$ref"] for each in parts(part) if "$ref" in each}
        return any(each in path or loops(target(schema, each) or {}, path | {each}) for each in references)

    return loops(schema, frozenset())


def strict(schema: Schema) -> Schema:
    """For OpenAI: closed objects with every property required, in order. An optional one may be null."""
    result = copy.deepcopy(schema)
    for part in list(parts(result)):
        for name in _LOCAL_ONLY:
            part.pop(name, None)
        if part.get("format") not in _STRICT_FORMATS:
            part.pop("format", None)
        if "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
        if "$ref" in part and len(part) > 1:  # strict mode allows nothing beside a $ref
            part["anyOf"] = [{"$ref": part.pop("$ref")}]
        if properties := part.get("properties"):
            for name, each in properties.items():
                if name not in part.get("required", ()) and "null" not in types_of(each):
                    properties[name] = {"anyOf": [each, {"type": "null"}]}
            part.setdefault("type", "object")
            part.update(required=list(properties), additionalProperties=False)
    return result


def types_of(schema: Any) -> set[str]:
    """The types that a schema names, itself or in its alternatives."""
    if not isinstance(schema, dict):
        return set()
    return own_types(schema).union(*map(types_of, schema.get("anyOf", ())))


def own_types(schema: Schema) -> set[str]:
    kinds = schema.get("type", ())
    return {kinds} if isinstance(kinds, str) else set(kinds)
