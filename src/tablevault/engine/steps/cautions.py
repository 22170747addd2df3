"""Warn of what is likely to waste money or to slip past its cap, and stop at cells that failed."""

import re
from collections.abc import Iterator, Mapping

from tablevault.builders.builder import Builder
from tablevault.builders.references import syntax
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import quote
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.store.notes import Note, NoteKind
from tablevault.values.plain import Failure

_WRITE = "For this row's cell, write"
_PLACEHOLDER = re.compile(r"\{\{?\s*([^\W\d]\w*)\s*\}\}?")


def warn_of_prompts(run: Run, step: Step, arguments: Arguments) -> list[str]:
    """Before a builder's first call: warn if its text looks meant to hold this row's cell, and does not."""
    found = list(dict.fromkeys(_slips(run, step))) if run.info.rows > 1 else []
    if arguments.says_no:
        found.append('when holds text such as "no", which is not false, so those rows get calls too')
    for text in found:
        run.warn(Note(NoteKind.RUN, text, step.builder.name))
    return found


def _slips(run: Run, step: Step) -> Iterator[str]:
    builder, own = step.builder, run.instance.source()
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
                source = next((use.source for _, use in step.uses if use.reference == part.text), None)
                if source and (part.table is None or source in row_sources or _has_own_key(source, own)):
                    meant = f"{part.text[:-2]}[{'index' if part.table is None else row}]>>"
                    yield f"{part.text} puts all rows into every {given.name}. {_WRITE} {meant}"


def _has_own_key(source: Source, own: Source) -> bool:
    """Whether it has a row for each of this table's, unlike a list of labels or of examples."""
    return bool(own.primary_key) and (source.primary_key, source.length) == (own.primary_key, own.length)


def report_uncovered(run: Run, dispatcher: Dispatcher) -> None:
    """After a builder's calls: say so if there was a cap, and none of them reported any usage."""
    if dispatcher.escaped_the_cap:
        text = (
            "max_cost could not cover it, since its function reported no usage. If it calls a paid "
            "service, have it call tablevault.report_usage(cost=...)"
        )
        run.warn(Note(NoteKind.RUN, text, dispatcher.builder.name))


def fail_first(run: Run, builder: Builder, failed: Mapping[int, Failure]) -> None:
    """Apply `on_error` to cells that failed outside a call. An inherited failure was dealt with upstream."""
    if own := [row for row, why in failed.items() if not why.is_inherited]:
        recorder = Recorder(run.caller, builder, 0, run.instance.source().key)
        recorder.fail([min(own)], Fault(failed[min(own)].cause))
    if run.control.reason:
        raise HaltedRun
