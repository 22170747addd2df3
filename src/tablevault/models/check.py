"""Try a model with a few tiny calls, made just as a builder makes them, and say what works."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import ValidationError

from tablevault.builders.context import CURRENT, CallContext, CallError, Report
from tablevault.builders.loop import Loop
from tablevault.builders.spec import Setup
from tablevault.errors import ArgumentError, counted
from tablevault.models.chat import LLMBuilder
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.fields import SETTINGS_HINT
from tablevault.models.sender import with_retries
from tablevault.models.spec import ModelSpec
from tablevault.values.text import shorten
from tablevault.values.wording import encodable

_OUTPUT_LIMIT = 1000
"""Enough for some reasoning, and it bounds the bill."""
_MOST_TRIES = 3
_TIMEOUT = 120
_NAME_AND_AGE = {"name": {"type": "string"}, "age": {"type": "integer"}}
_PERSON = {"type": "object", "properties": _NAME_AND_AGE, "required": ["name", "age"]}
_QUESTIONS: dict[str, dict[str, Any]] = {
    "key": {"prompt": "Say hello, in one word."},
    "labels": {"prompt": "Which kind of thing is a fox?", "choices": ["animal", "plant", "mineral"]},
    "schema": {"prompt": "Ada is 36. Give her name and age.", "schema": _PERSON},
}


@dataclass(frozen=True)
class CheckResult:
    name: str
    works: bool | None = None
    """None if it could not be tried."""
    text: str = ""


@dataclass(frozen=True)
class ModelCheck:
    model: str
    endpoint: str
    findings: list[CheckResult]

    @property
    def works(self) -> bool:
        return all(each.works for each in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "works": self.works}

    def __str__(self) -> str:
        words = {True: "ok", False: "FAILED", None: "skipped"}
        lines = [f"{each.name:<8}{words[each.works]:<9}{each.text}".rstrip() for each in self.findings]
        return encodable("\n".join([f"{self.model} at {self.endpoint}", *lines]))


def check_model(fields: Mapping[str, Any], *, is_embedding: bool = False) -> ModelCheck:
    """`fields` are a builder's, without its inputs. Nothing is stored. Raises `ArgumentError`."""
    specs = {"key": _spec(EmbeddingBuilder, {**fields, "text": "A fox."})} if is_embedding else _chat(fields)
    reports: list[Report] = []
    findings: list[CheckResult] = []
    for name, spec in specs.items():
        # Only a server that has answered can say more.
        findings.append(_try(name, spec, reports) if reports or not findings else CheckResult(name))
    first = specs["key"]
    findings.append(CheckResult("usage", *_usage(reports)) if reports else CheckResult("usage"))
    findings.append(CheckResult("price", *_price(reports, first)) if reports else CheckResult("price"))
    return ModelCheck(first.model, "this machine" if first.is_local else first.address.shown, findings)


def _chat(fields: Mapping[str, Any]) -> dict[str, ModelSpec]:
    plain = _spec(LLMBuilder, {**fields, **_QUESTIONS["key"]})
    assert isinstance(plain, LLMBuilder)
    parameters = dict(plain.parameters)
    if plain.protocol.output_limit(parameters) == plain.protocol.output_limit({}):
        parameters[plain.protocol.limit_name] = _OUTPUT_LIMIT
    limited = {**fields, "parameters": parameters}
    return {name: _spec(LLMBuilder, limited | question) for name, question in _QUESTIONS.items()}


def _spec(kind: type[ModelSpec], fields: Mapping[str, Any]) -> ModelSpec:
    try:
        return kind.without_table({"retries": _MOST_TRIES - 1, "timeout": _TIMEOUT, **fields})
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
            unknown = problem["loc"][0]
            raise ArgumentError(f'{kind.__name__} has no field "{unknown}". {SETTINGS_HINT}') from None
        place = "".join(f"{name}: " for name in problem["loc"][:2])
        raise ArgumentError(f"{place}{problem.get('ctx', {}).get('error') or problem['msg']}") from None


def _try(name: str, spec: ModelSpec, reports: list[Report]) -> CheckResult:
    """`reports` gains the report of each attempt that the model answered."""
    setup, context = Setup({}, os.getcwd()), CallContext(None, None, lambda: False)
    arguments = {place[0]: value for place, value in spec.inputs().items()}
    token, loop, tries = CURRENT.set(context), Loop(), 0

    async def attempt() -> Any:
        nonlocal tries
        tries, context.pending = tries + 1, None
        try:
            result = call(**arguments)
            return await result if inspect.isawaitable(result) else result
        except CallError as error:
            if context.report.model or context.report.input_tokens is not None:
                reports.append(context.report)
            if tries == _MOST_TRIES:  # waits count too, as someone is watching
                raise CallError(str(error), "fail_row") from None
            raise

    with setup.cleanup:
        setup.cleanup.callback(CURRENT.reset, token)
        setup.cleanup.callback(loop.close)
        call = spec.make_call(setup)
        try:
            value = loop.awaited(with_retries(attempt, _MOST_TRIES))
        except CallError as error:
            return CheckResult(name, False, str(error))
    reports.append(context.report)
    shown = f"a vector of {len(value)} numbers" if hasattr(value, "shape") else shorten(value)
    return CheckResult(name, True, f"it gave {shown}" + (f", at try {tries}" if tries > 1 else ""))


def _usage(reports: list[Report]) -> tuple[bool, str]:
    if any(each.detail.get("usage_estimated") for each in reports):
        return True, "the server does not report its tokens, so they are estimated"
    if not all(each.input_tokens for each in reports):
        return False, "the server does not report its tokens, so the ledger will have none"
    given = sum(each.input_tokens or 0 for each in reports)
    made = sum(each.output_tokens or 0 for each in reports)
    return True, f"{given:,} tokens in and {made:,} out, in {counted(len(reports), 'call')}"


def _price(reports: list[Report], spec: ModelSpec) -> tuple[bool, str]:
    why = spec.unpriced()
    if any(each.unpriced for each in reports):
        return False, f"max_cost will not work: {why or 'these calls had no known cost'}"
    cost = f"this check cost ${sum(each.cost or 0.0 for each in reports):.6f}"
    # A price may be known only afterwards, as with an Azure deployment, whose model only the reply names.
    return True, f"{cost}; but before a call, for plan and max_cost, {why}" if why else cost
