"""Give an answer its schema's types at every depth, so that all the rows of a column agree.

JSON does not tell 3 from 3.0, and a model may order a record's fields as it likes or leave optional ones out.
A column that held such differences could be stored only as text.
"""

from collections.abc import Iterator
from typing import Any

from tablevault.models import schemas
from tablevault.models.schemas import Schema

_EXACT_IN_A_FLOAT = 2**53
_KINDS = {dict: {"object"}, list: {"array"}, int: {"integer", "number"}, float: {"integer", "number"}}


class Conformer:
    def __init__(self, schema: Schema, validator: Any) -> None:
        self._schema, self._validator = schema, validator

    def conform(self, value: Any, part: Any, fills: bool = True) -> Any:
        """With `fills`, a record gains the properties that it lacks: their default, or null."""
        if type(value) not in _KINDS:
            return value
        rules = list(self._rules(value, part))
        if type(value) is dict:
            return self._record(value, rules, fills)
        if type(value) is list:
            return [self.conform(each, _item_rule(rules, at), fills) for at, each in enumerate(value)]
        kinds = [_own_types(rule) for rule in rules]
        if any("number" in each for each in kinds):
            return float(value) if abs(value) <= _EXACT_IN_A_FLOAT else value
        return int(value) if any("integer" in each for each in kinds) and value == int(value) else value

    def _record(self, value: dict[str, Any], rules: list[Schema], fills: bool) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for rule in rules:
            for name, part in rule.get("properties", {}).items():
                if name in value:
                    record[name] = self.conform(record.get(name, value[name]), part, fills)
                elif fills and name not in record:
                    default = part.get("default") if isinstance(part, dict) else None
                    # A default is not filled in turn: in a recursive schema that would never end.
                    record[name] = self.conform(default, part, fills=False)
        others = {"allOf": [rule.get("additionalProperties") for rule in rules]}
        return record | {
            name: self.conform(item, others, fills) for name, item in value.items() if name not in record
        }

    def _rules(self, value: Any, part: Any) -> Iterator[Schema]:
        """`part`, with what it refers to and the alternatives that `value` falls under."""
        if not isinstance(part, dict):
            return
        yield part
        inner = list(part.get("allOf", ()))
        if "$ref" in part:
            inner.append(schemas.target(self._schema, part["$ref"]))
        options = [
            each for name in ("anyOf", "oneOf") for each in part.get(name, ()) if _may_hold(each, value)
        ]
        if len(options) > 1 and type(value) in (dict, list):
            options = [each for each in options if self._validator.evolve(schema=each).is_valid(value)][:1]
        for each in (*inner, *options):
            yield from self._rules(value, each)


def _own_types(part: Schema) -> set[str]:
    kinds = part.get("type", ())
    return {kinds} if isinstance(kinds, str) else set(kinds)


def _may_hold(part: Any, value: Any) -> bool:
    return isinstance(part, dict) and ("type" not in part or bool(_own_types(part) & _KINDS[type(value)]))


def _item_rule(rules: list[Schema], at: int) -> Any:
    for rule in rules:
        items = rule.get("items")
        leading = rule.get("prefixItems", items if isinstance(items, list) else ())
        if at < len(leading):
            return leading[at]
        if isinstance(items, dict):
            return items
    return None
