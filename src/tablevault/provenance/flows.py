"""An instance's lineage, column by column."""

from collections.abc import Iterator

from tablevault.store.records import CORRECTIONS_FIELD, SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.values.records import Record

COPY, EXPLODE = "create_data_table_from_table", "explode"


class Flow(Record, frozen=True):
    """One source column that one column was made from."""

    column: str
    edge: Edge
    source_column: str
    table_id: str | None
    """The source's, like `instance_id`. A metadata table has neither."""
    instance_id: str | None


def passes_rows_on(builder: BuilderInfo | None) -> bool:
    """Whether it is a built-in function that makes each row from one source row."""
    code = builder.code if builder else None
    return bool(code and code.built_in and code.function in (COPY, EXPLODE))


def flows(info: InstanceInfo) -> Iterator[Flow]:
    for edge in info.lineage:
        if edge.field == CORRECTIONS_FIELD:
            continue
        builder = info.builder(edge.builder)
        source = (info.table_id, info.id) if edge.table == SELF else (edge.table_id, edge.instance_id)
        if builder and builder.trace and edge.field == "query":
            for column in (each for each in builder.trace.columns if each in info.columns):
                reads = [*builder.trace.columns[column], *builder.trace.conditions]
                own = (read for read in reads if (read.table, read.selector) == (edge.table, edge.selector))
                for name in dict.fromkeys(name for read in own for name in read.columns):
                    yield Flow(column, edge, name, *source)
            continue
        made = [column.name for column in info.schema if edge.builder in (None, column.builder)]
        is_copy = passes_rows_on(builder) and edge.field == "arguments.df"
        # A column that is copied under its own name owes nothing to the ones copied beside it.
        copied = set(made) & set(edge.columns) if is_copy else set()
        for column in made:
            for name in edge.columns:
                if column not in copied or name == column or name not in copied:
                    yield Flow(column, edge, name, *source)
