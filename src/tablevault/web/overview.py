"""The overview: operations, lineage, each table's versions and state, and spend."""

from starlette.responses import Response

from tablevault.web import graph
from tablevault.web.instances import InstanceView
from tablevault.web.operations import watched
from tablevault.web.pages import PageRequest, records
from tablevault.web.spend import spend_of
from tablevault.web.traits import traits_of


def show(visit: PageRequest) -> Response:
    tv = visit.tv
    # Read these first: an operation that ends meanwhile is still listed, so the page will refresh itself.
    operations = watched(tv)
    tables = records(tv.status())
    views = [
        InstanceView.load(tv, each["table"], each["instance_id"]) for each in tables if each["instance_id"]
    ]
    names = {each.table_id: each.table for each in views}
    edges = {
        (names[edge["table_id"]], each.table)
        for each in views
        for edge in each.facts["lineage"]
        if edge.get("table_id") in names
    }
    return visit.render(
        "overview.html",
        **operations,
        description=tv.get_descriptions().get("description"),
        tables=tables,
        traits={each.table: traits_of(tv, each) for each in views},
        versions={
            each["table"]: {
                name: tv.get_table_instances(each["table"], name)[-1] for name in each["other_versions"]
            }
            for each in tables
        },
        drawing=graph.draw([each["table"] for each in tables], sorted(edges)),
        node_height=graph.NODE_HEIGHT,
        spend=spend_of(tv),
    )
