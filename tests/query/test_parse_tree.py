"""The parts of DuckDB's parse tree and plan that queries rely on. They are no public interface of its own."""

import json

import duckdb
import pytest

from tablevault.builders.sql.syntax import Printer, parse_query, walk

SELECT = "cte_map modifiers select_list from_table where_clause group_expressions group_sets having qualify"
WINDOW = "function_name arguments partitions orders arg_orders start end distinct"
CALL = "function_name qualified_name arguments filter order_bys distinct query_location"
STAR = "relation_name exclude_list qualified_exclude_list replace_list rename_list columns expr"
TABLE = "catalog_name schema_name table_name qualified_name alias column_name_alias at_clause sample"
NODES = {
    "SELECT_NODE": ("select 1", f"{SELECT} aggregate_handling sample"),
    "SET_OPERATION_NODE": ("select 1 union select 2", "setop_type setop_all children modifiers"),
    "RECURSIVE_CTE_NODE": ("with recursive r as (select 1 union from r) from r", "cte_name left right"),
    "EMPTY": ("select 1", ""),
    "BASE_TABLE": ("from t", TABLE),
    "JOIN": ("from t join u using (a)", "left right condition join_type ref_type using_columns alias"),
    "SUBQUERY": ("select 1 in (from t)", "subquery subquery_type child comparison_type"),
    "TABLE_FUNCTION": ("from range(1)", "function with_ordinality alias column_name_alias"),
    "EXPRESSION_LIST": ("values (1)", "values alias"),
    "PIVOT": ("from t pivot (sum(a) for b in (1))", ""),
    "SHOW_REF": ("describe select 1", "query"),
    "DISTINCT_MODIFIER": ("select distinct 1", "distinct_on_targets"),
    "ORDER_MODIFIER": ("select 1 order by 1", "orders"),
    "DESCENDING": ("select 1 order by 1 desc", "expression null_order"),
    "LIMIT_MODIFIER": ("select 1 limit 1", "limit offset limit_type"),
    "COLUMN_REF": ("select a", "column_names alias"),
    "POSITIONAL_REFERENCE": ("select #1", ""),
    "STAR": ("select *", STAR),
    "CONSTANT": ("select 1", "literal"),
    "INTEGER": ("select 1", "text"),
    "PARAMETER": ("select ?", ""),
    "CAST": ("select a::int", "query_location query_location_length"),
    "FUNCTION": ("select sum(a)", CALL),
    "WINDOW": ("select sum(a) over ()", WINDOW),
    "LAMBDA": ("select f(lambda x: x)", "lhs expr syntax_type"),
    "CONJUNCTION_AND": ("select a and b", "children"),
    "COMPARISON": ("select a = b", "left right"),
    "COMPARE_EQUAL": ("select a = b", "left right"),
    "COMPARE_LESSTHAN": ("select a < b", "left right"),
    "COMPARE_LESSTHANOREQUALTO": ("select a <= b", "left right"),
}


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        yield connection


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_the_fields_that_are_read_and_prints_back(connection, name):
    text, fields = NODES[name]
    tree = parse_query(connection, text).tree
    node = next(each for each in walk(tree) if name in map(each.get, ("type", "class", "kind")))
    assert set(fields.split()) <= node.keys()
    assert connection.extract_statements(Printer(connection).statement(tree))


def test_a_plan_has_the_types_of_its_expressions(connection):
    text = "select max(j) from (select '1'::json as j)"
    ((plan,),) = connection.execute("select json_serialize_plan(?::varchar)", [text]).fetchall()
    call = next(each for each in walk(json.loads(plan)) if each.get("type") == "BOUND_AGGREGATE")
    assert call["qname"]["path"][-1] == "max"
    assert call["children"][0]["return_type"]["type_info"]["alias"] == "JSON"
