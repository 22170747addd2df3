"""A person is followed through what happened to their table, and nobody else's work goes with them."""

import shutil

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from model_server import ModelServer
from sharing.team import unpack
from support import cells, note

from tablevault import (
    ArgumentError,
    NotFoundError,
    TableReferenceError,
    TableVault,
    TableVaultWarning,
    call,
    llm,
)

ZELDA = "zelda@example.org"
PEOPLE = pd.DataFrame(
    {
        "email": [ZELDA, "bob@example.org", "cy@example.org"],
        "name": ["Zelda Quux", "Bob Brown", "Cy Clark"],
        "city": ["Oslo", "Oslo", "Rome"],
        "age": [77, 30, 40],
    }
)


def shout(text):
    note(str(text))
    return str(text).upper()


def build(tv, name, rows="people", reads="<<people.name[self.key]>>", **options):
    tv.build(name, rows=rows, columns={"u": call(shout, text=reads)}, **options)


def assert_gone(*vaults):
    for tv in vaults:
        assert traces(tv.path, "zelda", "quux") == {} and tv.verify() == []


def assert_gone_from(remote):
    unpack(remote, remote.with_name("unpacked"))
    assert traces(remote.with_name("unpacked"), "zelda", "quux") == {}


@pytest.fixture(autouse=True)
def people(tv, calls):
    tv.ingest("people", PEOPLE, primary_key="email")


@pytest.fixture
def remote(tv, tmp_path):
    tv.push(tmp_path / "remote")
    return tmp_path / "remote"


@pytest.fixture
def bob(tmp_path, remote):
    (bob := TableVault(tmp_path / "bob", "bob")).pull(remote)
    return bob


def test_work_that_a_colleague_had_pushed_loses_the_row_and_keeps_its_lineage(
    tv, bob, calls, remote, any_size
):
    build(bob, "ages", "select age, name n from people", "<<self.n[index]>>", primary_key="age")
    build(bob, "towns", "select distinct city from people", "<<people.name[city::<<self.key>>]>>")
    bob.correct("towns", "Rome", "u", "checked")
    bob.push()
    tv.forget("people", [ZELDA])
    tv.push()
    bob.pull()
    assert_gone(tv, bob)
    assert_gone_from(remote)
    assert [tv.explain("ages", age, "n").inputs[0].value for age in (30, 40)] == ["Bob Brown", "Cy Clark"]
    calls.take()
    tv.refresh()
    assert len(calls.take()) == 1 and cells(tv, "towns")["u"][1] == "checked"
    tv.forget("people", ["cy@example.org"])
    assert cells(tv, "ages")["u"] == ["BOB BROWN"]


def test_a_vault_with_only_some_tables_takes_in_the_rest_before_it_pushes_a_forget(tv, tmp_path, remote):
    build(tv, "loud")
    tv.push()
    (part := TableVault(tmp_path / "part", "pat")).pull(remote, tables="people")
    part.forget("people", [ZELDA])
    part.push(remote, tables="people")
    assert_gone_from(remote)


def test_a_condition_meets_the_rows_that_others_have_pushed(tv, bob, remote):
    bob.ingest("people", PEOPLE[:1].assign(email="zelda@example.net"), mode="append")
    bob.push()
    assert "pulls from" in tv.forget("people", where="age = 77", dry_run=True).notes[0]
    shutil.move(remote, away := remote.with_name("away"))
    with pytest.raises(NotFoundError, match="nothing was forgotten"):
        tv.forget("people", where="age = 77")
    shutil.move(away, remote)
    assert tv.forget("people", where="age = 77").rows == 2
    tv.push()
    bob.pull()
    assert_gone(tv, bob)


@pytest.mark.parametrize("who", ["here", "a colleague", "and ingested again"])
def test_what_was_built_from_a_deleted_table_is_reached(tv, bob, who):
    build(tv, "loud")
    tv.push()
    bob.pull()
    (bob if who == "a colleague" else tv).delete_table("people")
    if who == "and ingested again":
        tv.ingest("people", PEOPLE, primary_key="email")
    bob.push()
    tv.forget("people", [ZELDA])
    tv.push()
    bob.pull()
    assert_gone(tv, bob)
    assert cells(bob, "loud")["u"] == ["BOB BROWN", "CY CLARK"]


@pytest.mark.parametrize("keeps_email", [True, False])
def test_a_person_is_followed_through_a_change_of_key(tv, keeps_email):
    build(tv, "loud")
    numbered = PEOPLE.assign(id=[1, 2, 3])
    tv.ingest("people", numbered if keeps_email else numbered.drop(columns="email"), primary_key="id")
    tv.forget("people", [1])
    assert_gone(tv)
    tv.ingest("people", PEOPLE, primary_key="email")
    assert cells(tv, "people")["name"] == ["Bob Brown", "Cy Clark"]


def test_an_equal_number_under_an_earlier_key_is_someone_else(tv):
    for key, numbers in {"row": [3, 2, 1], "id": [1, 2, 3]}.items():
        tv.ingest("t", PEOPLE.assign(**{key: numbers}), primary_key=key)
    tv.forget("t", [1])
    assert cells(tv, "t", instance_id=tv.get_table_instances("t")[0])["name"] == ["Bob Brown", "Cy Clark"]


@pytest.mark.parametrize("named", ["first.txt", "second.txt"])
def test_a_file_is_followed_through_a_rename(tv, tmp_path, named):
    (folder := tmp_path / "letters").mkdir()
    (folder / "first.txt").write_text("Dear Quillon")
    (folder / "other.txt").write_text("Dear all")
    tv.ingest("letters", folder)
    (folder / "first.txt").rename(folder / "second.txt")
    tv.refresh()
    tv.forget("letters", [named])
    tv.refresh(force_execute=True)
    assert traces(tv.path, "quillon") == {} and cells(tv, "letters")["file_name"] == ["other.txt"]


def test_a_copy_whose_source_is_known_is_reached_and_is_neither_stale_nor_pushed_with_it(tv, tmp_path):
    tv.create_table("clean")
    tv.create_instance("clean", external=True)
    tv.write_instance(tv.get_dataframe("people").query("age > 35"), "clean", primary_key="email")
    tv.ingest("names", tv.sql("select upper(name) who from people"))
    tv.ingest("ages", tv.sql("select age from people"))
    tv.ingest("people", PEOPLE[1:2].assign(age=31), mode="upsert")
    assert not tv.status()["stale"].any()
    tv.push(tmp_path / "audit", tables="clean")
    (auditor := TableVault(tmp_path / "auditor", "audrey")).pull(tmp_path / "audit")
    assert auditor.get_tables() == ["clean"]
    tv.forget("people", [ZELDA])
    tv.push(tmp_path / "audit", tables="clean")
    auditor.pull()
    assert_gone(tv, auditor)
    assert (cells(tv, "names")["who"], cells(tv, "ages")["age"]) == (["BOB BROWN", "CY CLARK"], [30, 40])


@pytest.mark.parametrize(
    "query",
    [
        "select email, name from people except select email, name from people where age < 18",
        "select columns('email|name') from people",
        "select name, min(email) email from people group by 1 having 0 < (select count(*) from people)",
    ],
)
def test_under_any_query_the_other_rows_keep_their_calls_and_verdicts(tv, calls, query):
    build(tv, "some", query, "<<self.name[index]>>", primary_key="email")
    tv.correct("some", "cy@example.org", "u", "checked")
    calls.take()
    tv.forget("people", [ZELDA])
    assert_gone(tv)
    tv.refresh()
    assert calls.take() == [] and sorted(cells(tv, "some")["u"]) == ["BOB BROWN", "checked"]


@pytest.mark.parametrize("tidies", [False, True])
def test_only_her_own_group_loses_its_verdict_and_the_dry_run_names_it(tv, tidies):
    build(tv, "towns", "select city, list(name) names from people group by city", "<<self.names[index]>>")
    for city in ("Oslo", "Rome"):
        tv.correct("towns", city, "u", f"about {city}")
    for each in tv.get_table_instances("towns")[:-1] if tidies else ():
        tv.delete_instance("towns", each)
    report = tv.forget("people", [ZELDA], dry_run=True)
    assert report.tables["towns"].other_verdicts == (("Oslo", "u"),) and "'Oslo' (u)" in str(report)
    tv.forget("people", [ZELDA])
    assert_gone(tv)
    tv.refresh()
    assert cells(tv, "towns")["u"] == ["['BOB BROWN']", "about Rome"]


@pytest.mark.parametrize("field", ["examples", "choices"])
def test_a_shared_input_is_erased_everywhere_and_takes_only_the_verdicts_that_quote_it(tv, remote, field):
    tv.build("shots", rows="select email, name as input, 'a' as output from people")
    shared = {"examples": "<<shots>>"} if field == "examples" else {"choices": "<<shots.input>>"}
    with ModelServer(lambda request: None if request.schema else "like Zelda Quux") as server:
        column = llm("<<people.city[self.key]>>", model="openai/gpt-4o-mini", base_url=server.url, **shared)
        tv.build("asked", rows="people", columns={"u": column})
    tv.correct("asked", "bob@example.org", "u", "Cy Clark")
    tv.correct("asked", "cy@example.org", "u", "Zelda Quux" if field == "choices" else "ask Zelda Quux")
    tv.push()
    tv.forget("people", [ZELDA])
    tv.push()
    assert_gone(tv)
    assert_gone_from(remote)
    assert cells(tv, "asked")["u"] == ["Cy Clark", None]


def test_examples_drawn_from_corrections_lose_only_hers(tv):
    build(tv, "loud")
    for email in PEOPLE["email"][:2]:
        tv.correct("loud", email, "u", f"fixed {len(email)}")
    query = "select email, name, c.value from _corrections c join people on c.key = email"
    build(tv, "shots", query, "<<self.name[index]>>", primary_key="email")
    tv.forget("people", ["cy@example.org"])
    assert len(tv.sql("from _corrections")) == len(cells(tv, "shots")["u"]) == 2
    tv.forget("people", [ZELDA])
    assert_gone(tv)
    assert (cells(tv, "loud")["u"], cells(tv, "shots")["u"]) == (["fixed 15"], ["BOB BROWN"])


@pytest.mark.parametrize("columns", [["email", "name"], ["name"]])
def test_a_row_with_no_key_is_followed_through_a_colleagues_rename(tv, bob, columns):
    tv.ingest("log", PEOPLE[columns])
    tv.push()
    bob.pull()
    bob.ingest("log", PEOPLE[columns].rename(columns={"name": "who"}))
    tv.forget("log", where="name = 'Zelda Quux'")
    tv.forget("people", [ZELDA])
    tv.push()
    bob.push()
    tv.pull()
    assert_gone(tv, bob)
    assert cells(tv, "log")["who"] == ["Bob Brown", "Cy Clark"]


def test_a_condition_can_name_a_column_that_only_earlier_instances_have(tv):
    tv.ingest("people", PEOPLE[1:].rename(columns={"name": "who"}))
    assert (
        "does not fit the columns of 1 instance" in tv.forget("people", where="who = 'Zelda Quux'").notes[0]
    )
    assert tv.forget("people", where="name = 'Zelda Quux'").rows == 1
    assert_gone(tv)


@pytest.mark.parametrize("name", ["Dee", "Eve"])
def test_a_condition_that_meets_one_side_of_a_conflict_is_refused(tv, bob, name):
    for vault, each in ((tv, "Dee"), (bob, "Eve")):
        vault.ingest("people", PEOPLE[:1].assign(email="info@example.org", name=each), mode="append")
        vault.push()
    with pytest.raises(ArgumentError, match="only one meets the condition"):
        tv.forget("people", where=f"name = '{name}'")


def test_a_group_that_the_person_joined_later_keeps_its_call_after_its_source_was_made_again(tv, calls):
    tv.ingest("people", PEOPLE[1:], primary_key="email")
    build(
        tv, "groups", "select city, string_agg(name) names from people group by city", "<<self.names[index]>>"
    )
    tv.delete_table("people")
    tv.ingest("people", PEOPLE, primary_key="email")
    tv.forget("people", [ZELDA])
    assert_gone(tv)
    assert cells(tv, "groups")["u"] == ["BOB BROWN", "CY CLARK"]


def test_a_colleagues_other_person_under_the_same_key_is_not_erased(tv, bob, remote):
    tv.ingest("tickets", [{"id": 1, "who": "Ann Ames"}], primary_key="id")
    tv.push()
    bob.pull()
    tv.ingest("tickets", [{"id": 2, "who": "Zelda Quux"}], mode="append")
    bob.ingest("tickets", [{"id": 2, "who": "Dee Dunn"}], mode="append")
    tv.forget("tickets", where="who like 'Zelda%'")
    tv.forget("people", [ZELDA])
    tv.push()
    for exchange in (bob.pull, bob.push):
        with pytest.raises(ArgumentError, match=r"so nothing was pulled. They are at \[1\] in base_"):
            exchange()
    assert cells(bob, "tickets")["who"] == ["Ann Ames", "Dee Dunn"]
    bob.ingest("tickets", [{"id": 3, "who": "Dee Dunn"}], mode="append")
    bob.forget("tickets", [2])
    bob.push()
    tv.pull()
    assert cells(tv, "tickets") == {"id": [1, 3], "who": ["Ann Ames", "Dee Dunn"]}
    assert_gone(tv, bob)
    assert_gone_from(remote)


@pytest.mark.parametrize("is_before", [True, False])
def test_a_row_with_no_key_is_followed_through_an_edit_of_other_columns(tv, bob, remote, is_before):
    tv.ingest("log", PEOPLE)
    tv.push()
    bob.pull()
    (tv if is_before else bob).ingest("log", PEOPLE.assign(city=PEOPLE.city.str.upper()))
    tv.forget("log", where="city = 'Oslo' and age = 77")
    tv.forget("people", [ZELDA])
    tv.push()
    bob.push()
    tv.pull()
    assert cells(tv, "log")["city"] == ["OSLO", "ROME"]
    assert_gone(tv, bob)
    assert_gone_from(remote)


def test_a_column_of_row_numbers_does_not_make_two_rows_one(tv):
    tv.ingest("daily", pd.DataFrame({"n": [1, 2], "site": "north", "who": ["Zelda Quux", "Bob Brown"]}))
    tv.ingest("daily", pd.DataFrame({"n": [1, 2], "site": "north", "who": ["Cy Clark", "Dee Dunn"]}))
    assert tv.forget("daily", where="who = 'Zelda Quux'").rows == 1
    assert cells(tv, "daily")["who"] == ["Cy Clark", "Dee Dunn"]


def test_a_position_and_a_bare_value_choose_no_rows(tv):
    tv.ingest("log", PEOPLE)
    with pytest.raises(ArgumentError, match="has no primary key, so choose its rows with where"):
        tv.forget("log", [1])
    for table, where in [("log", "age"), ("people", "77")]:
        with pytest.raises(ArgumentError, match="where is a value, and not true or false"):
            tv.forget(table, where=where)
        assert len(tv.get_dataframe(table)) == 3


def test_the_report_names_what_still_repeats_the_rows(tv):
    tv.ingest("orders", [{"id": 1, "buyer": ZELDA, "city": "Oslo"}], primary_key="id")
    tv.ingest("cities", [{"city": "Oslo"}], primary_key="city")
    with ModelServer() as server:
        examples = [{"input": "Zelda Quux", "output": "a name"}]
        kind = llm("What is {city}?", model="openai/gpt-4o", base_url=server.url, examples=examples)
        tv.build("kinds", rows="cities", columns={"kind": kind})
    orders, builder = tv.forget("people", [ZELDA]).notes
    assert orders == 'rows that stay in "orders" repeat a key or text of these (buyer); check them'
    assert builder.startswith("their key or text is written in 1 builder") and builder.endswith("kind.yaml")
    assert "1 key had been forgotten already" in tv.forget("people", [ZELDA]).notes


def test_a_pull_says_which_tables_lost_verdicts_with_the_rows(tv, bob):
    build(bob, "loud")
    bob.correct("loud", ZELDA, "u", "Z")
    tv.forget("people", [ZELDA])
    tv.push()
    summary = bob.get_process(bob.pull()).summary()
    assert 'with the forgotten rows, "loud" lost 1 row, 1 call, 1 correction' in summary


def test_a_correction_outlasts_a_new_key_of_its_source(tv):
    reads = "Dear <<people.name[self.key]>>"
    build(tv, "loud", reads=reads)
    tv.correct("loud", ZELDA, "u", "Z")
    tv.ingest("people", PEOPLE, primary_key="age")
    tv.refresh()
    assert tv.explain("loud", ZELDA, "u").state == "corrected"
    tv.ingest("people", PEOPLE.replace("Zelda Quux", "Zelda Q"), primary_key="age")
    tv.refresh()
    assert cells(tv, "loud")["u"][0] == "DEAR ZELDA Q"
    with pytest.warns(TableVaultWarning, match=r"no row has the key of 1 correction, as it was \(email\)"):
        build(tv, "loud", reads=reads)


@pytest.mark.parametrize("row", ["self.key", "email::<<self.email[index]>>"])
def test_a_new_key_of_its_source_does_not_turn_a_functions_value_into_a_series(tv, calls, row):
    build(tv, "loud", reads=f"<<people.name[{row}]>>")
    calls.take()
    tv.ingest("people", PEOPLE, primary_key="age")
    with pytest.raises(TableReferenceError, match=r'the key of "people" is now \(age\)'):
        tv.refresh()
    assert calls.take() == []
    tv.refresh("loud", force_execute=True)
    assert "DTYPE" in cells(tv, "loud")["u"][0]
    build(tv, "loud")
    assert cells(tv, "loud")["u"] == ["ZELDA QUUX", "BOB BROWN", "CY CLARK"]


def test_a_lookup_by_a_column_spares_other_rows_after_its_source_is_deleted(tv, calls):
    owners = [ZELDA, "bob@example.org", ZELDA]
    tv.ingest("pets", pd.DataFrame({"pet": ["cat", "dog", "eel"], "owner": owners}), primary_key="pet")
    tv.ingest("people", PEOPLE.assign(email=[ZELDA, "bob@example.org", "dee@example.org"]))
    reads = "<<people.name[email::<<self.owner[index]>>]>>"
    build(tv, "loud", rows="select pet, owner from pets", reads=reads)
    tv.ingest("people", PEOPLE.assign(name=["Zelda Quux", "Bob Brown", "Cy C"]))
    tv.delete_instance("people", tv.get_table_instances("people")[1])
    assert tv.forget("people", [ZELDA]).tables["loud"].calls == 2
    assert cells(tv, "loud")["u"] == [None, "BOB BROWN", None]
    assert traces(tv.path, "quux") == {}


@pytest.mark.parametrize(("before", "after"), [("00", ""), ("", "00"), ("00", "0")])
def test_a_person_stays_out_when_the_keys_lose_or_gain_zeros(tv, tmp_path, before, after):
    def save(zeros):
        (tmp_path / "t.csv").write_text(
            f"id,who\n{zeros}1,Ann Ames\n{zeros}2,Yann Ypres\n{zeros}20,Dee Dunn\n"
        )

    save(before)
    tv.ingest("tickets", tmp_path / "t.csv", primary_key="id")
    tv.forget("tickets", where="who like 'Yann%'")
    save(after)
    for _ in range(2):
        tv.refresh("tickets", force_execute=True)
        assert cells(tv, "tickets")["who"] == ["Ann Ames", "Dee Dunn"]
    assert not traces(tv.path, "Yann Ypres")


@pytest.mark.parametrize("gone", ["2", "002"])
def test_keys_that_differ_only_in_zeros_are_two_people(tv, gone):
    rows = [{"id": "2"}, {"id": "002"}]
    tv.ingest("tickets", rows, primary_key="id")
    tv.forget("tickets", [gone])
    tv.ingest("tickets", [*rows, {"id": "3"}])
    assert cells(tv, "tickets")["id"] == [each for each in ("2", "002", "3") if each != gone]


def test_a_colleagues_copy_without_the_zeros_is_erased_too(tv, bob, remote):
    names = ["Ann Ames", "Yann Ypres"]
    tv.ingest("tickets", pd.DataFrame({"id": ["001", "002"], "who": names}), primary_key="id")
    tv.push()
    bob.pull()
    bob.ingest("tickets", pd.DataFrame({"id": [1, 2], "who": names}))
    tv.forget("tickets", ["002"])
    for exchange in (tv.push, bob.pull, bob.push, tv.pull):
        exchange()
    assert not any(traces(each, "Yann Ypres") for each in (tv.path, bob.path, remote))


@pytest.mark.parametrize("is_tidied", [False, True])
def test_a_colleagues_verdict_on_a_cell_that_was_erased_meanwhile(tv, bob, remote, is_tidied):
    rows = [{"id": 1, "who": "Ann Ames", "town": "Ely"}, {"id": 2, "who": "Yann Ypres", "town": "Ely"}]
    tv.ingest("tickets", rows, primary_key="id")
    query = "select town, string_agg(who, ' ' order by id) as names from tickets group by town"
    tv.build("towns", rows=query, columns={"loud": call(lambda names: names.upper())})
    tv.push()
    bob.pull()
    tv.forget("tickets", [2])
    tv.refresh("towns")
    bob.correct("towns", "Ely", "loud", "two neighbours")
    if is_tidied:
        bob.ingest("tickets", rows[:1])
        bob.refresh("towns")
    for each in bob.get_table_instances("towns")[:-1]:
        bob.delete_instance("towns", each)
    for exchange in (bob.push, tv.push, bob.pull):
        exchange()
    gone = ["Yann Ypres"] if is_tidied else ["Yann Ypres", "two neighbours"]
    assert not any(traces(each.path, *gone) for each in (tv, bob))
