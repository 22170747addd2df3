"""The lineage of tables and columns, upstream and downstream, as a graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tablevault.display.rendering import for_notebook
from tablevault.errors import ArgumentError
from tablevault.provenance.flows import Flow, flows
from tablevault.provenance.sources import InstanceCache
from tablevault.store.arrivals import ingested_files
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_kept, find_table
from tablevault.store.store import Store
from tablevault.values.text import printable, shorten
from tablevault.values.wording import Branch, draw, one_line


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
                own = (node for node in self.nodes if node.table == table)
                inside = [f"  {ids[node]}[{_label(node.label)}]" for node in own]
                lines += [f"subgraph {box}[{_label(table)}]", *inside, "end"]
            else:
                lines.append(f"{box}[{_label(table)}]")
        lines += [f"f{n}[({_label(each.path)})] --> {boxes[each.table]}" for n, each in enumerate(self.files)]
        pairs = dict.fromkeys((ids[edge.source], ids[edge.target]) for edge in self.edges)
        lines += [f"{source} --> {target}" for source, target in pairs if source != target]
        return "\n".join(["flowchart LR", *(f"  {line}" for line in lines)]) + "\n"

    def __repr__(self) -> str:
        return draw(self._tree())

    def _repr_html_(self) -> str:
        return for_notebook("lineage.html", lineage=self, tree=self._tree())

    def _tree(self) -> Branch:
        branches = []
        sources: dict[Node, dict[str, None]] = defaultdict(dict)
        for edge in self.edges:
            sources[edge.target][str(edge.source)] = None
        for table in self.tables:
            sides = [side for side in ("upstream", "downstream") if table in getattr(self, side)]
            role = f" ({' and '.join(sides)})" if sides and table != self.table else ""
            lines = [f"read from {each.path}" for each in self.files if each.table == table]
            for node in (each for each in self.nodes if each.table == table):
                lines.append(f"{node.label} <- {', '.join(sources[node])}" if sources[node] else node.label)
            branches.append(Branch(table + role, [Branch(line) for line in lines]))
        title = ".".join(filter(None, (self.table, self.column))) or "the vault"
        return Branch(f"lineage of {title}", branches)


def _label(text: str) -> str:
    """Quoted, with all that Mermaid could take for markup as character codes."""
    safe = (each if each.isalnum() or each in " _-./()" else f"#{ord(each)};" for each in one_line(text))
    return f'"{"".join(safe)}"'


_DIRECTIONS = ("upstream", "downstream", "both")

Place = tuple[Instance, str]
"""A column of an instance."""


def lineage(
    store: Store, name: str | None, column: str | None, direction: str, instance_id: str | None
) -> Lineage:
    if direction not in _DIRECTIONS:
        raise ArgumentError(f'direction is "upstream", "downstream" or "both", not {shorten(direction)}')
    if not isinstance(column, str | None):
        raise ArgumentError(f"a column's name is text, not {shorten(column)}")
    tracer = _Tracer(store)
    if name is None:
        if column is not None or instance_id is not None:
            raise ArgumentError("a column or an instance_id needs its table_name")
        newest = _instances(store, only_newest=True)
        tracer.upstream([(each, column) for each in newest for column in each.info.columns])
        return tracer.graph(None, None, {}, {})
    if instance_id is None:
        instance = find_instance(store, find_table(store, name))
    else:
        instance = find_kept(store, name, instance_id)
    wanted = instance.info.columns if column is None else [instance.column_info(column).name]
    start = [(instance, each) for each in wanted]
    above = tracer.upstream(start) if direction != "downstream" else []
    below = tracer.downstream(start, by_instance=instance_id is not None) if direction != "upstream" else []

    def by_table(nodes: Iterable[Node]) -> dict[str, list[str]]:
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for node in nodes:
            if node.table != instance.table.name or column not in (None, node.column):
                found[node.table][node.column] = None
        return {table: list(columns) for table, columns in found.items()}

    return tracer.graph(instance.table.name, column, by_table(above), by_table(below))


def _instances(store: Store, *, only_newest: bool) -> Iterator[Instance]:
    """Those that are not deleted, or just the newest active one of each version of each table."""
    catalog = store.catalog
    for table in catalog.tables():
        if only_newest:
            versions = dict.fromkeys(each.rsplit("_", 2)[0] for each in catalog.instance_ids(table.id))
            infos = [catalog.latest(table.id, version, after=table.retired) for version in versions]
        else:
            infos = list(catalog.instances(table.id))
        yield from (Instance(store.layout, table, info) for info in infos if info)


class _Tracer:
    def __init__(self, store: Store) -> None:
        self._store, self._cache = store, InstanceCache(store)
        self._nodes: dict[Node, None] = {}
        self._links: dict[Link, None] = {}
        self._files: dict[Ingested, None] = {}

    def upstream(self, start: list[Place]) -> list[Node]:
        """Through the very instances that were read."""
        found, flows_into = [], dict[str, dict[str, list[Flow]]]()
        queue, seen = list(start), {(instance.info.id, column) for instance, column in start}
        for instance, column in queue:
            self._node(instance, column)
            info = instance.info
            if not info.builders or info.columns[column].builder in [each.builder for each in info.sources]:
                for path, checksum in ingested_files(instance):
                    self._files[Ingested(instance.table.name, printable(path), checksum or "")] = None
            if info.id not in flows_into:
                flows_into[info.id] = defaultdict(list)
                for flow in flows(info):
                    flows_into[info.id][flow.column].append(flow)
            for flow in flows_into[info.id][column]:
                source, name = self._cache.instance(flow.instance_id), flow.source_column
                found.append(node := self._node(source, name) if source else Node(flow.edge.table, name))
                self._link(node, instance, flow)
                if source is None or (source.info.id, name) in seen or name not in source.info.columns:
                    continue
                # A table that reads its own last instance would lead through all its history.
                if source.table.id != instance.table.id or source.info.id == info.id:
                    seen.add((source.info.id, name))
                    queue.append((source, name))
        return found

    def downstream(self, start: list[Place], *, by_instance: bool) -> list[Node]:
        """To all that read this instance; or else to what now rests on any instance of the table."""
        readers: dict[tuple[str | None, str], list[tuple[Instance, Flow]]] = defaultdict(list)
        for instance in _instances(self._store, only_newest=not by_instance):
            for flow in flows(instance.info):
                source_id = flow.instance_id if by_instance else flow.table_id
                readers[source_id, flow.source_column].append((instance, flow))
        found, queue = [], list(start)
        for instance, column in queue:
            node = self._node(instance, column)
            source_id = instance.info.id if by_instance else instance.table.id
            for reader, flow in readers.pop((source_id, column), ()):
                found.append(self._link(node, reader, flow))
                queue.append((reader, flow.column))
        return found

    def graph(
        self, table: str | None, column: str | None, above: dict[str, list[str]], below: dict[str, list[str]]
    ) -> Lineage:
        order = [*(name for name in reversed(above) if name != table), table]
        rank = {name: number for number, name in enumerate(order)}
        nodes = sorted(self._nodes, key=lambda node: rank.get(node.table, len(rank)))
        return Lineage(table, column, tuple(nodes), tuple(self._links), tuple(self._files), above, below)

    def _node(self, instance: Instance, column: str) -> Node:
        self._nodes[node := Node(instance.table.name, column, instance.archived)] = None
        return node

    def _link(self, source: Node, reader: Instance, flow: Flow) -> Node:
        """Add the link from `source` to a column of `reader`, and give the node of that column."""
        self._nodes[source] = None
        edge, target = flow.edge, self._node(reader, flow.column)
        ids = flow.instance_id, reader.info.id
        self._links[Link(source, target, edge.builder, edge.field, edge.reference, *ids)] = None
        return target
