"""What `explain` gives: one cell's provenance, as records, as JSON and as a tree."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tablevault.display.rendering import for_notebook, without_vectors
from tablevault.errors import counted
from tablevault.values.text import as_json, as_text, money, printable, shorten
from tablevault.values.wording import Branch, draw

_WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class Call:
    """The call that made a cell, also when a later operation reused it."""

    author: str
    process_id: str
    time: str
    latency: float
    reused: bool
    arguments: Mapping[str, Any]
    """One whose source is gone is left out, and a very large one is described in words."""
    prompt: str | None
    request: Any
    reply: Any
    requested_model: str | None
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    """USD, with the tries before it, like the tokens. None if unknown."""
    attempts: int
    errors: tuple[str, ...]
    """Of each try that failed."""
    traceback: str | None
    reads: tuple[Mapping[str, Any], ...]
    """The `method` and `arguments` of each read through `current_vault()`."""


@dataclass(frozen=True, kw_only=True)
class StepCall(Call):
    """A turn of a model, a tool call or a `step` inside a cell's call, or an answer that was rejected."""

    function: str | None
    result: Any


@dataclass(frozen=True, kw_only=True)
class TrainingCalls:
    """One operation's calls that trained a classifier."""

    process_id: str
    author: str
    calls: int
    cost: float | None
    keys: tuple[Any, ...]
    """Of their rows. They are given only for the cell that was asked about."""


@dataclass(frozen=True, kw_only=True)
class PredictionAudit:
    """The random check of the rows that one classifier labelled together."""

    predicted: int
    audits: int
    disagreements: int
    unanswered: int
    """Audits whose call failed. They are among the disagreements."""
    most_wrong: int
    """With `confidence`, no more of the predictions than this differ from the model's answers."""
    confidence: float
    label_audits: int
    """In the whole column, of the rows that were predicted to have this cell's label."""
    label_disagreements: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What a cascade's classifier gave in the model's place."""

    confidence: float
    """The classifier's own figure. It is not calibrated, and the guarantee does not rest on it."""
    trained_on: int | None = None
    """How many answers and corrections. None, like `audit`, if the instance that predicted it is deleted."""
    training: tuple[TrainingCalls, ...] = ()
    audit: PredictionAudit | None = None


@dataclass(frozen=True, kw_only=True)
class Code:
    module: str
    function: str
    built_in: bool
    fingerprint: str
    text: str | None
    """The whole module as it ran. None for a built-in function."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A field that says how a builder ran."""

    value: Any
    source: str
    """The file and line, `default`, or the kind of operation that was given it."""
    reference: str | None = None
    inputs: tuple["Explanation", ...] = ()


@dataclass(frozen=True, kw_only=True)
class CellCorrection:
    id: str
    value: Any
    replaced: Any
    reason: str
    author: str
    process_id: str
    time: str
    lapsed: bool
    rivals: tuple["CellCorrection", ...] = ()
    """While the cell is in conflict: the corrections that were pushed later, and had not seen this one."""


@dataclass(frozen=True, kw_only=True)
class File:
    """A file outside the vault, with its SHA-256 when it was read. Or a database, and its query."""

    path: str
    checksum: str | None
    query: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Explanation:
    """Who or what made one cell, from what, when, and at what cost. It prints as a tree."""

    table: str
    instance_id: str | None
    key: Any = None
    row: int | None = None
    column: str
    value: Any = None
    state: str
    """`computed`, `ingested`, a marked cell's state, or for a source `deleted`, `metadata` or `unknown`."""
    author: str | None = None
    """Of the correction that holds, else of the call or the write."""
    process_id: str | None = None
    time: str | None = None
    made_in: str | None = None
    """The instance that was executed or written, where this one is an edit of it."""
    description: str = ""
    error: str | None = None
    builder: str | None = None
    builder_type: str | None = None
    builder_text: str | None = None
    code: Code | None = None
    settings: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    call: Call | None = None
    steps: tuple[StepCall, ...] = ()
    correction: CellCorrection | None = None
    prediction: Prediction | None = None
    file: File | None = None
    traced_by_column: str | None = None
    """For a query's cell: why `inputs` has whole columns, and not just the cells that made it."""
    field: str | None = None
    """For an input: the builder's field that read it, with this `reference`."""
    reference: str | None = None
    inputs: tuple["Explanation", ...] = ()
    omitted: int = 0
    """How many source cells are left out of `inputs`."""

    @property
    def deleted(self) -> bool:
        return self.state == "deleted"

    def to_dict(self, *, vectors: bool = False) -> dict[str, Any]:
        """In JSON's own types. A vector is given by its length, unless `vectors`."""
        fields: dict[str, Any] = _jsonable({**vars(self), "deleted": self.deleted}, vectors)
        for name in ("traced_by_column", "prediction", "steps"):
            if fields[name] in (None, []):  # a call may have read this dict before there was such a field
                del fields[name]
        return fields

    def __repr__(self) -> str:
        return draw(_branch(self, set(), is_root=True))

    def _repr_html_(self) -> str:
        return for_notebook("explanation.html", tree=_branch(self, set(), is_root=True))


def _jsonable(value: Any, vectors: bool) -> Any:
    if isinstance(value, Explanation):
        return value.to_dict(vectors=vectors)
    if type(value).__module__ == __name__:  # one of the other records above
        return _jsonable(vars(value), vectors)
    if isinstance(value, Mapping):
        return {printable(str(as_json(key))): _jsonable(item, vectors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item, vectors) for item in value]
    value = as_json(value if vectors else without_vectors(value))
    return printable(value) if isinstance(value, str) else value


def _shown(value: Any) -> str:
    return shorten(value[:_WIDTH] if isinstance(value, str) else as_json(without_vectors(value)), _WIDTH)


def _whole(value: Any) -> str:
    """The text of a value that `_shown` cuts short, and nothing for any other."""
    return as_text(without_vectors(value)) if _shown(value).endswith("...") else ""


def _by(author: str | None, time: str | None, remark: str = "") -> str:
    text = f"by {author}, {(time or '')[:19].replace('T', ' ')} UTC"
    return f"{text}: {remark[: 3 * _WIDTH]}" if remark else text


def _branch(cell: Explanation, drawn: set[tuple[Any, ...]], *, is_root: bool = False) -> Branch:
    """The cell that was asked about is shown in full, and its sources more briefly.

    `drawn` has the cells whose sources are in the tree already, so that they are not drawn again.
    """
    name = (f"{cell.field}: " if cell.field else "") + f"{cell.table}.{cell.column}"
    if cell.state == "deleted":
        return Branch(f"{name}: deleted (instance {cell.instance_id})")
    if cell.state == "metadata":
        return Branch(f"{name}: metadata, as it was then")
    if cell.state == "unknown":
        return Branch(f"{name}: which cell was read cannot be told, as an instance on the way was deleted")
    head = f"{name}[{shorten(cell.key)}] " + ("failed" if cell.error else f"= {_shown(cell.value)}")
    if cell.inputs:
        identity = (cell.table, cell.instance_id, cell.row, cell.column, _size(cell))
        if identity in drawn:
            return Branch(f"{head}  (as above)")
        drawn.add(identity)
    children = [Branch(text) for text in _facts(cell)]
    if is_root:
        children += _details(cell)
    children += [_branch(each, drawn) for each in cell.inputs]
    if cell.omitted:
        more = "more " if cell.inputs else ""
        children.append(Branch(f"... and {counted(cell.omitted, f'{more}source cell')} not shown"))
    return Branch(f"{head}  (instance {cell.instance_id})" if is_root else head, children, _whole(cell.value))


def _size(cell: Explanation) -> int:
    """The same cell may be followed further in one place than in another."""
    return 1 + sum(map(_size, cell.inputs))


def _facts(cell: Explanation) -> Iterator[str]:
    if cell.error:
        yield f"error: {cell.error[: 3 * _WIDTH]}"
    if fix := cell.correction:
        by = _by(fix.author, fix.time, fix.reason)
        if fix.lapsed:
            yield f"lapsed correction to {_shown(fix.value)} {by}"
        elif cell.state == "confirmed":
            yield f"confirmed {by}"
        else:
            yield f"corrected from {_shown(fix.replaced)} {by}"
        for rival in fix.rivals:
            yield f"in conflict with {_shown(rival.value)} {_by(rival.author, rival.time, rival.reason)}"
    if cell.builder:
        call, how = cell.call, cell.builder_type
        how = f"{cell.code.module}.{cell.code.function}" if cell.code else (call and call.model) or how
        made = f", called {_by(call.author, call.time)}" if call else ""
        if call and call.reused:
            made += ", reused"
        yield f"builder {cell.builder} ({how}){made}"
        if call and (spend := _spend(call)):
            yield spend
        if cell.state == "kept":
            yield f"kept from instance {cell.made_in}, whose builder may differ from today's"
        if cell.prediction:
            confidence = f"confidence {cell.prediction.confidence:.2f}"
            yield f"predicted by its cascade's classifier in the model's place, with {confidence}"
    elif cell.state == "written":
        yield f"written {_by(cell.author, cell.time, cell.description)}"
    if cell.traced_by_column:
        yield f"traced by column, and not by cell: {cell.traced_by_column}"
    if cell.file and cell.file.query:
        yield f"database {cell.file.path}, query: {' '.join(cell.file.query.split())}"
    elif cell.file:
        yield f"file {cell.file.path}" + (f" (sha256 {cell.file.checksum})" if cell.file.checksum else "")


def _spend(call: Call) -> str:
    parts = []
    if call.input_tokens is not None or call.output_tokens is not None:
        parts.append(f"{call.input_tokens or 0:,} tokens in, {call.output_tokens or 0:,} out")
    if call.cost is not None or parts:
        parts.append("cost unknown" if call.cost is None else money(call.cost))
    if call.attempts > 1:
        parts.append(f"{call.attempts} attempts")
    return ", ".join(parts)


def _details(cell: Explanation) -> Iterator[Branch]:
    if cell.process_id:
        yield Branch(f"operation {cell.process_id}")
    if cell.prediction:
        yield from _prediction(cell.prediction)
    if call := cell.call:
        if call.prompt is not None:
            yield Branch(f"prompt: {_shown(call.prompt)}", whole=_whole(call.prompt))
        if call.reply is not None:
            reply = call.reply if (words := words_in(call.reply)) is None else words
            yield Branch(f"reply: {_shown(reply)}", whole=_whole(reply))
        arguments = {n: v for n, v in call.arguments.items() if n != "prompt" or call.prompt is None}
        if arguments:
            yield Branch("arguments", [Branch(f"{name} = {_shown(v)}") for name, v in arguments.items()])
        if cell.steps:
            yield Branch(counted(len(cell.steps), "step"), list(map(_step, cell.steps)))
        for read in call.reads[:5]:
            yield Branch(f"read {read['method']}: {_shown(read['arguments'])}")
    hidden = ("python_function", "code_module", "is_custom")  # the builder's line has these
    settings = []
    for name, each in cell.settings.items():
        if name not in hidden and each.source != "default":
            where = ": ".join(filter(None, (each.source, each.reference)))
            inputs = [_branch(inner, set()) for inner in each.inputs]
            settings.append(Branch(f"{name} = {_shown(each.value)}  ({where})", inputs))
    if settings:
        yield Branch("settings", settings)


def _step(step: StepCall) -> Branch:
    facts = ", ".join(filter(None, (_spend(step), "reused" if step.reused else "")))
    if step.function:
        given = ", ".join(f"{name}={_shown(each)}" for name, each in step.arguments.items())
        head, lines = f"{step.function}({given})", [] if step.errors else [f"gave: {_shown(step.result)}"]
    else:
        head = step.model or step.requested_model or "a model"
        uses = step.result.get("uses", ()) if isinstance(step.result, dict) else ()
        texts = {"prompt": step.prompt, "reply": words_in(step.reply) or (None if uses else step.result)}
        lines = [f"{name}: {_shown(each)}" for name, each in texts.items() if each]
        lines += [f"called: {each['name']}" for each in uses]
    lines += [f"error: {each[: 3 * _WIDTH]}" for each in step.errors]
    return Branch(f"{head}  ({facts})" if facts else head, list(map(Branch, lines)))


def _prediction(prediction: Prediction) -> Iterator[Branch]:
    if (audit := prediction.audit) is None or prediction.trained_on is None:
        return
    calls = sum(each.calls for each in prediction.training)
    corrections = prediction.trained_on - calls
    others = f" and {counted(corrections, 'correction')}" if corrections > 0 else ""
    groups = []
    for each in prediction.training:
        keys = f", for rows {shorten(list(each.keys), 60)}" if each.keys else ""
        made = f"{counted(each.calls, 'call')} by {each.author} in {each.process_id}"
        groups.append(Branch(f"{made}, {'cost unknown' if each.cost is None else money(each.cost)}{keys}"))
    yield Branch(f"trained on {counted(calls, 'call')}{others}", groups)
    failed = f", counting {audit.unanswered:,} that failed" if audit.unanswered else ""
    wrong = f"at most {audit.most_wrong:,} of {counted(audit.predicted, 'prediction')} differ from the model"
    own = f"of this label: {audit.label_disagreements:,} of {audit.label_audits:,} disagreed"
    details = [Branch(f"{wrong}, with {100 * audit.confidence:g}% confidence"), Branch(own)]
    yield Branch(f"audit: {audit.disagreements:,} of {audit.audits:,} disagreed{failed}", details)


def words_in(reply: Any) -> str | None:
    """The text of a provider's reply, or of a part of one. None if it has none, or is in no known format."""
    match reply:
        case {"choices": [{"message": {"content": str(text)}}, *_]}:
            return text
        case {"type": "reasoning"} | {"phase": "commentary"}:  # what a model says between its tool calls
            return None
        case {"choices": [{"message": {"content": [*parts]}}, *_]}:
            return words_in({"content": parts})
        case {"content": [*parts]} | {"output": [*parts]}:
            texts = [text for text in map(words_in, parts) if text is not None]
            return "".join(texts) if texts else None
        case {"text": str(text)} if reply.get("type", "text") in ("text", "output_text"):
            return text
    return None
