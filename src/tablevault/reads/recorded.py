"""Record what a running function reads through the vault, and make those reads again."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from tablevault.store.instances import Instance
from tablevault.store.records import READS_FIELD, Edge, RecordedRead
from tablevault.values import hashing, tagged
from tablevault.values.column import Frame
from tablevault.values.convert import is_table, to_frame
from tablevault.values.digests import is_sum
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.records import Mutable

T = TypeVar("T")


class _Seen(Mutable):
    edges: list[Edge] = []
    content: Callable[[], Any] | None = None
    former: Callable[[], Any] | None = None


_SEEN: ContextVar[_Seen | None] = ContextVar("tablevault_seen", default=None)


def saw(
    edges: Iterable[Edge], content: Callable[[], Any] | None = None, former: Callable[[], Any] | None = None
) -> None:
    """A read says which columns it used.

    `content` stands for its result, where that holds paths, and `former` is what did so in format 1.
    """
    if seen := _SEEN.get():
        seen.edges += edges
        seen.content, seen.former = content, former


def is_recording() -> bool:
    return _SEEN.get() is not None


def edge_to(instance: Instance, columns: Iterable[str] | None = None, selector: str | None = None) -> Edge:
    known = instance.info.columns
    return Edge(
        field=READS_FIELD,
        reference=f"<<{instance.table.name}{f'({selector})' if selector else ''}>>",
        table=instance.table.name,
        table_id=instance.table.id,
        selector=selector,
        instance_id=instance.info.id,
        columns={name: known[name].digest for name in (known if columns is None else columns)},
        primary_key=instance.info.primary_key,
        whole=columns is None,
    )


def edge_to_metadata(name: str, frame: Frame) -> Edge:
    digests = {column: cells.digest for column, cells in frame.columns.items()} if is_recording() else {}
    return Edge(field=READS_FIELD, reference=f"<<{name}>>", table=name, columns=digests)


def frame_content(frame: Frame) -> Any:
    return [[name, column.digest] for name, column in frame.columns.items()]


def observed(
    method: str, arguments: dict[str, Any], read: Callable[[], T], before: RecordedRead | None = None
) -> tuple[T | Exception, RecordedRead]:
    """Make a read. An error is a result too, since the function may catch it and go on."""
    token = _SEEN.set(seen := _Seen())
    result: T | Exception
    try:
        result = read()
    except Exception as error:
        result = error
    finally:
        _SEEN.reset(token)
    digest = hashing.digest(seen.content() if seen.content else _content(result))
    if before and seen.former and digest != before.digest and _may_be_of_format_1(before):
        digest = before.digest if hashing.digest(seen.former()) == before.digest else digest
    edges = tuple(edge.but(field=READS_FIELD) for edge in seen.edges)
    return result, RecordedRead(method, _encode(arguments), digest, edges)


def _may_be_of_format_1(read: RecordedRead) -> bool:
    return not any(is_sum(digest) for edge in read.edges for digest in edge.columns.values())


def _content(result: Any) -> Any:
    if isinstance(result, Exception):
        return [type(result).__name__]
    try:
        if is_table(result):
            return frame_content(to_frame(result))
        return plain(result.to_dict() if hasattr(result, "to_dict") else result)
    except UnstorableError:
        return repr(result)


def _encode(arguments: dict[str, Any]) -> str:
    def storable(value: Any) -> Any:
        if isinstance(value, slice | range):
            return {type(value).__name__: [value.start, value.stop, value.step]}
        return {"tuple": list(value)} if isinstance(value, tuple) else {"value": value}

    try:
        return tagged.encode({name: storable(value) for name, value in arguments.items()}).decode()
    except UnstorableError:
        return "{}"  # it cannot be made again, so its call is never reused


def arguments_of(read: RecordedRead) -> dict[str, Any]:
    makers: dict[str, Callable[..., Any]] = {"slice": slice, "range": range, "tuple": lambda *parts: parts}
    stored = tagged.decode(read.arguments.encode())
    given = ((name, kind, body) for name, each in stored.items() for kind, body in each.items())
    return {name: body if kind == "value" else makers[kind](*body) for name, kind, body in given}
