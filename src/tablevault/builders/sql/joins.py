"""Steps that combine two relations: joins, UNION ALL, and subqueries inside expressions."""

from tablevault.builders.sql import relation
from tablevault.builders.sql.relation import Dependencies, Named, QueryCell, Relation, Sort, least, uses_of
from tablevault.builders.sql.sandbox import no_column
from tablevault.builders.sql.scope import SelectScope, same_name
from tablevault.builders.sql.steps import equalities, loosened
from tablevault.builders.sql.syntax import Node, UntraceableError, conjuncts, find_all, is_subquery
from tablevault.errors import ArgumentError


def join_condition(node: Node, left: Relation, right: Relation, outer: SelectScope) -> list[Node]:
    if node["condition"] is None:
        equal = left.context.printer.parse("a = b")
        pairs = _shared(node, left, right)
        return [{**equal, "left": one.cell.node, "right": other.cell.node} for one, other in pairs]
    scope = outer.inner().but(columns=left.columns + right.columns)
    condition = scope.resolve(node["condition"])
    if find_all(condition, is_subquery):
        raise UntraceableError("a subquery in a join's condition")
    return conjuncts(condition)


def _shared(node: Node, left: Relation, right: Relation) -> list[tuple[Named, Named]]:
    """The two sides of each column of a USING clause or a natural join."""

    def find(side: Relation, name: str) -> Named:
        if (found := SelectScope(side.context, side.columns).column(name)) is None:
            tables = dict.fromkeys(each.table for each in side.columns)
            raise no_column(name, tables, [each.name for each in side.columns])
        side.context.use(found.cell)
        return found

    names = node["using_columns"]
    if node["ref_type"] == "NATURAL":
        visible = [each.name for each in left.columns if not each.hidden]
        names = [name for name in visible if any(same_name(name, each.name) for each in right.columns)]
    return [(find(left, name), find(right, name)) for name in names]


def join(node: Node, left: Relation, right: Relation, parts: list[Node]) -> Relation:
    kind = "FULL" if node["join_type"] == "OUTER" else node["join_type"]
    condition, failures = loosened(left, parts)
    rows = Relation(left.context, f"(SELECT * FROM {left.sql} {kind} JOIN {right.sql} ON {condition})")
    rows.links, rows.counted = left.links | right.links, left.counted + right.counted
    tested = relation.as_conditions(uses_of(relation.cells_in(parts)))
    rows.conditions = [*left.conditions, *right.conditions, *tested]
    rows.ties = left.order + right.order
    rows.keys = Dependencies(left.keys.identity + right.keys.identity, left.keys.rules + right.keys.rules)
    rows.doubt = rows.add_failure([left.doubt, right.doubt])
    rows.put_in_doubt(failures)
    shared = _shared(node, left, right)
    places = [(left.columns.index(one), right.columns.index(other)) for one, other in shared]
    sides = [list(left.columns), list(right.columns)]
    for at, (side, padded) in enumerate([(left, ("RIGHT", "FULL")), (right, ("LEFT", "FULL"))]):
        # If the match is in doubt, this side may turn out to be all nulls.
        if kind in padded and (unsure := least([side.doubt, *failures])):
            sides[at] = rows.fail_columns(sides[at], unsure)
    on_left = {each.cell.value for each in left.columns}
    for first, second in equalities(parts):
        if kind == "INNER":
            rows.keys.equate(first, second)
        elif kind != "FULL" and (first in on_left) != (second in on_left):
            known, follows = (first, second) if (first in on_left) == (kind == "LEFT") else (second, first)
            rows.keys.add([known, *(left if kind == "LEFT" else right).keys.identity], [follows])
    merged = {}
    for here, there in places:
        one, other = sides[0][here], sides[1][there]
        kept = other if kind == "RIGHT" else one
        cell = _either(rows, one.cell, other.cell) if kind == "FULL" else kept.cell
        merged[here] = one.but(cell=cell, merged=True)
        sides[0][here], sides[1][there] = one.but(hidden=True), other.but(hidden=True)
    for at, each in enumerate(sides[0]):
        rows.columns += [merged[at], each] if at in merged else [each]
    rows.columns += sides[1]
    rows.step()
    return rows


def _either(rows: Relation, one: QueryCell, other: QueryCell) -> QueryCell:
    """The USING column of a full join."""
    value = rows.add(f"coalesce({one.value}, {other.value})")
    cell = QueryCell(value, uses_of([one, other]), rows.add_failure([one.failed, other.failed]))
    rows.keys.add([value], [one.value, other.value])
    if one.origin and other.origin:
        origin = rows.add(f"coalesce({one.origin}, {other.origin})")
        return cell.but(copies=tuple(dict.fromkeys(one.copies + other.copies)), origin=origin)
    return cell


def union_all(branches: list[Relation], by_name: bool) -> Relation:
    context = branches[0].context
    names = [each.name for each in branches[0].columns]
    if by_name:
        for each in (each for branch in branches for each in branch.columns):
            if not any(same_name(each.name, name) for name in names):
                names.append(each.name)
        grid = [
            [next((each.cell for each in b.columns if same_name(each.name, name)), None) for b in branches]
            for name in names
        ]
    elif any(len(branch.columns) != len(names) for branch in branches):
        raise ArgumentError("each side of a UNION must have the same number of columns")
    else:
        grid = [[branch.columns[at].cell for branch in branches] for at in range(len(names))]
    selected: dict[str, list[str | None]] = {}

    def select(terms: list[str | None]) -> str | None:
        if not any(terms):
            return None
        selected[name := context.name()] = terms
        return name

    columns = []
    for name, cells in zip(names, grid, strict=True):
        present = [cell for cell in cells if cell]
        value = str(select([cell.value if cell else None for cell in cells]))
        made = QueryCell(value, uses_of(present), select([cell.failed if cell else None for cell in cells]))
        if all(cell.origin for cell in present):
            copies = tuple(dict.fromkeys(column for cell in present for column in cell.copies))
            made = made.but(copies=copies, origin=select([cell.origin if cell else None for cell in cells]))
        columns.append(Named(name, made))
    number, doubt = str(select([str(at) for at in range(len(branches))])), select([b.doubt for b in branches])
    for branch in branches:
        for name in [*branch.links, *(sort.value for sort in branch.order)]:
            selected[name] = [name if each is branch else None for each in branches]
    selects = []
    for at, branch in enumerate(branches):
        terms = ", ".join(f"{each[at] or 'NULL'} AS {name}" for name, each in selected.items())
        selects.append(f"SELECT {terms} FROM {branch.sql}")
    rows = Relation(context, f"({' UNION ALL '.join(selects)})", columns, doubt=doubt)
    rows.links = {link: many for branch in branches for link, many in branch.links.items()}
    rows.counted = [use for branch in branches for use in branch.counted]
    rows.conditions = [use for branch in branches for use in branch.conditions]
    rows.ties = [Sort(number), *(sort for branch in branches for sort in branch.order)]
    rows.keys = Dependencies([context.name()])
    return rows


def exists(rows: Relation, inner: Relation, *, by_cell: bool) -> QueryCell:
    sure = f"{inner.sql} WHERE {inner.doubt} IS NULL" if inner.doubt else inner.sql
    value = f"EXISTS (SELECT 1 FROM {sure})"
    failure = inner.doubt and f"CASE WHEN NOT {value} THEN (SELECT min({inner.doubt}) FROM {inner.sql}) END"
    cell = QueryCell(value, () if inner.conditions else tuple(inner.counted), failure)
    return _as_column(rows, inner, cell, inner.sql if by_cell else None)


def subquery(
    rows: Relation, node: Node, inner: Relation, tested: QueryCell | None, is_correlated: bool
) -> QueryCell:
    """`tested` is the left side of IN or ANY."""
    if node["subquery_type"] == "EXISTS":
        return exists(rows, inner, by_cell=is_correlated)
    if len(inner.columns) != 1:
        raise UntraceableError("a subquery of several columns inside an expression")
    given, source = inner.columns[0].cell, inner.sql
    failure = least([inner.doubt, given.failed])
    values = f"(SELECT {given.value} FROM {source}{f' WHERE {failure} IS NULL' if failure else ''})"
    if tested is None:
        cell = QueryCell(values, given.uses, failure and f"(SELECT min({failure}) FROM {source})")
        return _as_column(rows, inner, cell, source if is_correlated else None)
    printer = rows.context.printer
    _, operator, _ = printer.text({**printer.parse("a = b"), "type": node["comparison_type"]}).split()
    value = f"({tested.value} {operator} ANY {values})"
    matches = f"{source} WHERE {tested.value} {operator} {given.value}"
    if failure:
        # A null makes NOT IN unknown, so it counts like a match.
        possible = f"{failure} IS NOT NULL AND ({tested.value} {operator} {given.value}) IS NOT false"
        unknown = f" OR {given.failed} IS NOT NULL" if given.failed else ""
        first = f"(SELECT min({failure}) FROM {source} WHERE {possible}{unknown})"
        failure = f"CASE WHEN {value} IS NOT true THEN {first} END"
    cell = QueryCell(value, tested.uses + given.uses, least([tested.failed, failure]))
    return _as_column(rows, inner, cell, matches if operator == "=" else None)


def _as_column(rows: Relation, inner: Relation, cell: QueryCell, read: str | None) -> QueryCell:
    """`read` gives the inner rows that one outer row read. Without it, each reads them all."""
    rows.step()
    uses = [*cell.uses, *relation.as_conditions(inner.conditions)]
    uses += inner.unread_sources(uses)
    links: dict[str | None, str | None] = {}
    for link, many in inner.links.items():
        if read is None:
            links[link] = None
            rows.context.reasons.append("a subquery that every row reads in full")
        elif any(use.link == link for use in uses):
            links[link] = name = rows.add(f"(SELECT {relation.gathered(link, many)} FROM {read})")
            rows.links[name] = True
    relinked = tuple(use._replace(link=links.get(use.link, use.link)) for use in uses)
    column = QueryCell(rows.add(cell.value), relinked, rows.add_failure([cell.failed]))
    rows.step()
    return column
