"""Warn of prompts that are likely to waste money, and stop at cells that failed."""

import re
from collections.abc import Iterator, Mapping

from tablevault.builders.references import syntax
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import quote
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.run import BuilderRun
from tablevault.engine.steps.arguments import Arguments
from tablevault.formats.incoming import FORMULA_FAILURES
from tablevault.store.records import Tally
from tablevault.values.plain import Failure

_WRITE = "For this row's cell, write"
_PLACEHOLDER = re.compile(r"\{\{?\s*([^\W\d]\w*)\s*\}\}?")


def warn_of_prompts(run: BuilderRun, arguments: Arguments) -> list[str]:
    """Before a builder's first call: warn if its text looks meant to hold this row's cell, and does not."""
    found = list(dict.fromkeys(_slips(run))) if run.info.rows > 1 else []
    if arguments.says_no:
        found.append('when holds text such as "no", which is not false, so those rows get calls too')
    for text in found:
        run.warn(text)
    return found


def _slips(run: BuilderRun) -> Iterator[str]:
    builder, own = run.builder, run.instance.source()
    row_sources = [use.source for _, use in run.steps[0].uses if use.source.length > 1]
    row = "self.key" if own.primary_key else "index"
    has_varying = any(syntax.varies(each.part) for each in builder.inputs)
    for given in builder.inputs:
        if given.place[0] not in builder.spec.text_fields or not isinstance(given.part, syntax.Text):
            continue
        for part in given.part.parts:
            if isinstance(part, syntax.Literal):
                for placeholder in _PLACEHOLDER.finditer(part.text):
                    name = placeholder[1]
                    source = next((each for each in row_sources if name in each.names), None)
                    if source:
                        meant = f"<<{source.name}.{quote(name)}[{row}]>>"
                    elif name in own.names:
                        meant = f"<<self.{quote(name)}[index]>>"
                    elif not has_varying:
                        meant = f"<<TABLE.{quote(name)}[{row}]>>"
                    else:
                        continue
                    yield f"{placeholder[0]} in its {given.name} is sent as it is written. {_WRITE} {meant}"
            elif isinstance(part, syntax.Reference) and not part.conditions:
                source = next((use.source for _, use in run.step.uses if use.reference == part.text), None)
                if source and (part.table is None or source in row_sources or _has_own_key(source, own)):
                    meant = f"{part.text[:-2]}[{'index' if part.table is None else row}]>>"
                    yield f"{part.text} puts all rows into every {given.name}. {_WRITE} {meant}"


def _has_own_key(source: Source, own: Source) -> bool:
    """Whether it has a row for each of this table's, unlike a list of labels or of examples."""
    return bool(own.primary_key) and (source.primary_key, source.length) == (own.primary_key, own.length)


def fail_cells(run: BuilderRun, failed: Mapping[int, Failure]) -> None:
    """Count cells that failed outside a call, and apply `on_error` to the first that this run caused."""
    run.progress.add(Tally(failed=len(failed)))
    if own := [
        row for row, why in failed.items() if not why.is_inherited and why not in FORMULA_FAILURES.values()
    ]:
        recorder = Recorder(run.caller, run.builder, 0, run.instance.source().key)
        recorder.fail([min(own)], Fault(failed[min(own)].cause))
    run.control.raise_if_halted()
