"""Find the column that each name in a query stands for."""

from collections.abc import Callable, Mapping

from tablevault.builders.sql.classify import expansion, is_aggregate, is_unnest
from tablevault.builders.sql.relation import Context, Named, QueryCell
from tablevault.builders.sql.sandbox import no_column
from tablevault.builders.sql.syntax import Node, UntraceableError, reference, rewrite, rewrite_inside, walk
from tablevault.errors import ArgumentError, NotFoundError, suggest
from tablevault.values.records import Mutable

Usable = Callable[[QueryCell], bool] | None
"""Which columns may be used, if not all. An alias wins over a column that may not."""


def same_name(one: str, other: str) -> bool:
    """SQL ignores the case of ASCII letters only."""
    return one.encode().lower() == other.encode().lower()


class SelectScope(Mutable):
    """The names that one SELECT can use."""

    context: Context
    columns: list[Named] = []
    outer: "SelectScope | None" = None
    tables: Mapping[str, Node] = {}
    """The entries of WITH clauses, each with the `tables` that it can use itself."""
    aliases: dict[str, Node] = {}
    is_correlated: bool = False
    """A query inside it used one of its names, or one from further out."""

    def inner(self) -> "SelectScope":
        return SelectScope(self.context, outer=self, tables=self.tables)

    def visible(self, table: str | None) -> list[Named]:
        """The columns that a name with this table in front, or with none, can reach."""
        if table is None:
            return [each for each in self.columns if not each.hidden]
        return [each for each in self.columns if same_name(each.table, table) and not each.merged]

    def column(self, name: str, table: str | None = None) -> Named | None:
        found = [each for each in self.visible(table) if same_name(each.name, name)]
        if len(found) > 1:
            options = " or ".join(f"{each.table}.{each.name}" for each in found)
            raise ArgumentError(f'the column "{name}" is ambiguous; write {options}')
        return found[0] if found else None

    def resolve(self, tree: Node, is_usable: Usable = None, bound: frozenset[str] = frozenset()) -> Node:
        """The expression with each name replaced, but for a lambda's parameters, which are in `bound`."""

        def change(node: Node) -> Node | None:
            match node["class"]:
                case "COLUMN_REF":
                    names = node["column_names"]
                    return node if names[0].lower() in bound else self._name(names, is_usable)
                case "LAMBDA" if node["syntax_type"] == "LAMBDA_KEYWORD":
                    names = [name for each in walk(node["lhs"]) for name in each.get("column_names", ())]
                    own = set(map(str.lower, names))
                    return {**node, "expr": self.resolve(node["expr"], is_usable, bound | own)}
                case "FUNCTION":
                    usable = None if is_aggregate(node) else is_usable
                    return rewrite_inside(self._call(node), lambda each: self.resolve(each, usable, bound))
                case "STAR" | "POSITIONAL_REFERENCE":
                    raise UntraceableError("COLUMNS, * or a column's position inside an expression")
            return None

        return dict(rewrite(tree, change))

    def _call(self, node: Node) -> Node:
        name = node["function_name"]
        if any(is_aggregate(each) or is_unnest(each) for each in expansion(node, self.context.printer)):
            raise UntraceableError(f"{name}()")
        given = node["arguments"]
        *path, _ = node["qualified_name"]["path"]
        if path and path[-1] != "main":  # as in text.lower()
            given = [{"name": "", "expression": reference(*path)}, *given]
            node = {**node, "schema": "", "catalog": "", "qualified_name": {"path": [name]}}
        if name == "struct_pack":  # a field is named after its column
            names = [each["name"] or each["expression"].get("column_names", [""])[-1] for each in given]
            given = [{**each, "name": field} for each, field in zip(given, names, strict=True)]
        return {**node, "arguments": given}

    def _name(self, names: list[str], is_usable: Usable) -> Node:
        scope: SelectScope | None = self
        while scope is not None:
            if (node := scope._own_name(names, is_usable)) is not None:
                return node
            if scope := scope.outer:
                scope.is_correlated = True
        raise self._unknown(names)

    def _own_name(self, names: list[str], is_usable: Usable) -> Node | None:
        found, fields = self.column(names[1], names[0]) if len(names) > 1 else None, names[2:]
        if found is None:
            found, fields = self.column(names[0]), names[1:]
            alias = self.aliases.get(names[0].lower())
            if alias is not None and (found is None or (is_usable and not is_usable(found.cell))):
                if fields:
                    raise UntraceableError("a field of an alias")
                return alias
        if found is not None:
            cell = self.context.use(found.cell)
            return {**cell.node, "column_names": [cell.value, *fields]}
        if len(names) == 1 and any(same_name(each.table, names[0]) for each in self.columns):
            raise UntraceableError("a whole row as one value")
        return None

    def _unknown(self, names: list[str]) -> NotFoundError:
        columns, scope = list(self.columns), self.outer
        while scope is not None:
            columns, scope = columns + scope.columns, scope.outer
        tables = dict.fromkeys(each.table for each in columns if each.table)
        if len(names) == 1:
            return no_column(names[0], tables, [*(each.name for each in columns), *self.aliases])
        if own := [each.name for each in columns if same_name(each.table, names[0])]:
            return no_column(names[1], names[:1], own)
        return NotFoundError(f'the query has no table or column "{names[0]}".{suggest(names[0], tables)}')

    def star(self, star: Node) -> list[tuple[str, Node]]:
        """The name and expression of each column that a `*` stands for."""
        if star["columns"] or star["expr"] or star["qualified_exclude_list"]:
            raise UntraceableError("COLUMNS, or EXCLUDE with a table's name")
        columns = self.visible(star["relation_name"] or None)
        if not columns or any(each["key"]["table"] for each in star["rename_list"]):
            raise UntraceableError("* of a record, or RENAME with a table's name")
        replaced = {each["key"].lower(): each["value"] for each in star["replace_list"]}
        renamed = {each["key"]["column"].lower(): each["value"] for each in star["rename_list"]}
        for name in [*star["exclude_list"], *replaced, *renamed]:
            if not any(same_name(each.name, name) for each in columns):
                raise self._unknown([name])
        outputs = []
        for each in columns:
            if not any(same_name(each.name, name) for name in star["exclude_list"]):
                own = each.name.lower()
                tree = self.resolve(replaced[own]) if own in replaced else self.context.use(each.cell).node
                outputs.append((renamed.get(own, each.name), tree))
        return outputs
