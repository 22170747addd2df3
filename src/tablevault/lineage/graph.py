"""The lineage of tables and columns, upstream and downstream, as a graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tablevault.text.escaping import one_line
from tablevault.text.tree import Branch, draw


@dataclass(frozen=True)
class Node:
    table: str
    column: str
    deleted: bool = False
    """The instance that was read has been deleted since."""

    def __str__(self) -> str:
        return f"{self.table}.{self.label}"

    @property
    def label(self) -> str:
        return f"{self.column} (deleted)" if self.deleted else self.column


@dataclass(frozen=True)
class Link:
    """`target`, in the instance `instance_id`, was made from `source`."""

    source: Node
    target: Node
    builder: str | None
    field: str
    reference: str
    source_instance_id: str | None
    instance_id: str


@dataclass(frozen=True)
class Ingested:
    """A file or folder that a table was read from."""

    table: str
    path: str
    checksum: str


@dataclass(frozen=True, repr=False)
class Lineage:
    """Columns, and which was made from which. It prints as a tree."""

    table: str | None
    column: str | None
    nodes: tuple[Node, ...]
    edges: tuple[Link, ...]
    files: tuple[Ingested, ...]
    upstream: dict[str, list[str]]
    """The columns that it was made from, directly or not, by table. The nearest come first."""
    downstream: dict[str, list[str]]
    """Likewise, those that were made from it."""

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(node.table for node in self.nodes))

    def to_dict(self) -> dict[str, Any]:
        """In JSON's own types."""
        parts = {name: list(part) if type(part) is tuple else part for name, part in asdict(self).items()}
        return {**parts, "tables": self.tables}

    def to_mermaid(self, *, columns: bool = True) -> str:
        """A Mermaid flowchart: a box of columns for each table, or without `columns` a node for each."""
        boxes = {name: f"t{number}" for number, name in enumerate(self.tables)}
        ids = {node: f"c{number}" if columns else boxes[node.table] for number, node in enumerate(self.nodes)}
        lines = []
        for table, box in boxes.items():
            if columns:
                inside = [
                    f"  {ids[node]}[{_label(node.label)}]" for node in self.nodes if node.table == table
                ]
                lines += [f"subgraph {box}[{_label(table)}]", *inside, "end"]
            else:
                lines.append(f"{box}[{_label(table)}]")
        lines += [f"f{n}[({_label(each.path)})] --> {boxes[each.table]}" for n, each in enumerate(self.files)]
        pairs = dict.fromkeys((ids[edge.source], ids[edge.target]) for edge in self.edges)
        lines += [f"{source} --> {target}" for source, target in pairs if source != target]
        return "\n".join(["flowchart LR", *(f"  {line}" for line in lines)]) + "\n"

    def __repr__(self) -> str:
        title = ".".join(filter(None, (self.table, self.column))) or "the vault"
        return draw(Branch(f"lineage of {title}", list(self._branches())))

    def _branches(self) -> Iterator[Branch]:
        sources: dict[Node, dict[str, None]] = defaultdict(dict)
        for edge in self.edges:
            sources[edge.target][str(edge.source)] = None
        for table in self.tables:
            sides = [side for side in ("upstream", "downstream") if table in getattr(self, side)]
            role = f" ({' and '.join(sides)})" if sides and table != self.table else ""
            lines = [f"read from {each.path}" for each in self.files if each.table == table]
            lines += [node.label + _made_from(sources[node]) for node in self.nodes if node.table == table]
            yield Branch(table + role, [Branch(line) for line in lines])


def _made_from(sources: Iterable[str]) -> str:
    return f" <- {listed}" if (listed := ", ".join(sources)) else ""


def _label(text: str) -> str:
    """Quoted, with all that Mermaid could take for markup as character codes."""
    safe = (each if each.isalnum() or each in " _-./()" else f"#{ord(each)};" for each in one_line(text))
    return f'"{"".join(safe)}"'
