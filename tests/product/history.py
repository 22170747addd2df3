"""One seeded history of two or three vaults and a remote, checked against the model after each step.

To add a feature: give it a table in `model.TABLES`, or a step here.
"""

import itertools
import os
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from model_server import ModelServer, calling
from product import model
from product.model import TABLES, Knowledge, Person
from sharing.team import unpack
from support import Calls, cells, module, note

from tablevault import CheckError, TableVault, call, llm, summarise

WORK = """
from pathlib import Path
from tablevault import ask, step

def tag(table, key, x):
    note([table, key, f"tag {x}"])
    return f"tag {x}"

def card(table, key, x, folder):
    (Path(folder) / f"{x}.txt").write_text(tag(table, key, x))
    return f"{x}.txt"

def greet(x):
    return f"hello {x}"

def nothing(x):
    return 0

def look_up(key: str, x: str):
    note(["agent", key, f"tag {x}", "tool"])
    return f"tag {x}"

def agent(table, key, x, url):
    return ask(f"{key} {step(tag, table, key, x)[4:]}", model="openai/gpt-4o", base_url=url, tools=[look_up])

def filed(table, key, x, path):
    note([table, key, text := f"tag {x} like {Path(path).read_text()}"])
    return text
"""
SHOTS = "select email, name as input, 'tag' as output from people where id in (0, 1)"
BY_EMAIL = {"loud", "owned"}
"""The tables whose calls look a person up in `people`, by its first key."""
KILLED = """
import sys
from guarantees.faults import Faults, skip_flushes
from tablevault import TableVault
folder, author, at, action = sys.argv[1:]
skip_flushes()
Faults(folder, "kill", int(at)).install()
eval(action, {"tv": TableVault(f"{folder}/{author}", author)})
"""


def model_server():
    def reply(request):
        if request.body["model"] == "summing":
            (x,) = set(re.findall(r"Name\d+v\d+x", request.prompt))
            note(["summed", Person(*model.people_in(x), 0, "").email, model.answer(x)])
            return model.answer(x)
        key, x = (request.question if "tools" in request.body else request.prompt).split()
        if "tools" in request.body:
            note(["agent", key, model.answer(x), len(request.results)])
            return request.results[0] if request.results else calling("look_up", key=key, x=x)
        if request.body["model"].startswith("mine"):
            note(["kept", key, model.answer(x), request.body["model"]])
            return model.answer(x)
        examples = [each["content"] for each in request.body["messages"][:-1] if each["role"] == "user"]
        note(["asked", key, text := model.answer(x, sorted(examples))])
        return text

    return ModelServer(reply)


class Member:
    def __init__(self, folder, name):
        self.name, self.tv, self.knows = name, TableVault(folder / name, name), Knowledge()
        self.people = {}
        """The rows that it shows, by number."""

    def state(self):
        """It differs after any step that gave the vault, or its model, something new."""
        files = (each for each in self.tv.path.glob("tables/**/*.*") if each.is_file())
        return set(self.knows.events), {(each, each.stat().st_ino) for each in files}


class History:
    def __init__(self, folder, seed, server, kills=0, tables=None):
        self.folder, self.dice, self.server, self.kills = Path(folder), random.Random(seed), server, kills
        os.environ["TABLEVAULT_TEST_CALLS"] = str(self.folder / "calls")
        self.calls, self.numbers, self.log = Calls(self.folder / "calls"), itertools.count(), []
        self.team = [Member(self.folder, name) for name in "abc"[: self.dice.choice([2, 2, 3])]]
        self.remote, self.next_person = Knowledge(), itertools.count()
        self.tables = tables or self.dice.sample(list(TABLES), 2)
        self.has_deleted_people, self.unsure = False, set()
        self.has_visits = seed % 3 == 0
        self.style = self.folder / "style.txt"
        self.style.write_text("first")

    def run(self, length):
        steps = {
            self.append: 3,
            self.upsert: 3,
            self.remove: 1,
            self.refresh: 4,
            self.correct: 3,
            self.forget: 3,
            self.push: 5,
            self.pull: 2,
            self.tidy: 1,
            self.reshape: 1,
            self.snapshot: 0.5,
            self.ingest_again: 0.5,
            self.break_a_check: 0.7,
            self.experiment: 1,
            **({self.change_model: 2} if "kept" in self.tables else {}),
            **({self.edit_the_file: 2} if "filed" in self.tables else {}),
            **({self.visit: 4, self.ban: 1} if self.has_visits else {}),
        }
        try:
            self.begin()
            for step in self.dice.choices(list(steps), list(steps.values()), k=length):
                self.take(step, self.dice.choice(self.team))
            self.end()
        except (Exception, pytest.fail.Exception) as error:
            error.add_note("\n".join([f"tables: {self.tables}", *self.log]))
            raise

    def take(self, step, member):
        self.log.append(f"{member.name}.{step.__name__}")
        before = member.state()
        step(member)
        if member.state() != before:
            self.check(member)

    def said(self, *facts):
        self.log[-1] += " " + " ".join(map(str, facts))

    def record(self, member, kind, subject, value=None):
        member.knows.add(next(self.numbers), kind, subject, value)

    def begin(self):
        first = self.team[0]
        module(first.tv, WORK)
        places = pd.DataFrame({"city": list(model.COUNTRIES), "country": list(model.COUNTRIES.values())})
        with closing(sqlite3.connect(self.folder / "places.db")) as database:
            places.to_sql("places", database, index=False)
        address = f"sqlite:///{self.folder}/places.db"
        first.tv.ingest("cities", address, query="select * from places", primary_key="city")
        self.log.append("begin")
        if self.has_visits:
            self.visit(first, "Guest0x")
            first.tv.build(
                "greetings", rows="visits", columns={"u": call("work.greet", x="<<visits.guest[index]>>")}
            )
        self.write(
            first, [self.new_person() for _ in range(5)], "replace", primary_key="email", checks=["age < 200"]
        )
        self.check(first)
        if self.dice.random() < 0.6:
            self.take(self.refresh, first)
        first.tv.push(self.folder / "remote")
        self.remote.learn(first.knows)
        for member in self.team[1:]:
            member.tv.pull(self.folder / "remote")
            self.learn(member)
            self.check(member)

    def end(self):
        self.meet()
        self.take(self.refresh, self.team[-1])
        self.meet()
        fresh = Member(self.folder, "fresh")
        fresh.tv.pull(self.folder / "remote")
        self.learn(fresh)
        self.check(fresh)
        self.check_erased(fresh.tv.path, fresh.knows)
        self.check_tables(fresh)
        shown = [
            {name: self.shown(each, name) for name in each.tv.get_tables()} for each in (fresh, *self.team)
        ]
        assert all(each == shown[0] for each in shown)

    def meet(self):
        for member in self.team:
            self.take(self.push, member)
        for member in self.team[:-1]:
            self.take(self.pull, member)

    # The steps

    def new_person(self):
        return Person(next(self.next_person), 0, self.dice.choice(model.CITIES))

    def frame(self, member, people):
        names = {"email": "email", "id": "number", "name": "name", "city": "city", "age": "age"}
        names[member.knows.setting("column", "note")] = "note"
        return pd.DataFrame({name: [getattr(each, own) for each in people] for name, own in names.items()})

    def write(self, member, people, mode, **options):
        member.tv.ingest("people", self.frame(member, people), mode=mode, **options)
        for each in people:
            if member.people.get(each.number) != each:
                self.record(member, "row", each.number, each)
        if mode == "replace":
            self.record(member, "rewrite", None)

    def append(self, member):
        self.said(person := self.new_person())
        self.write(member, [person], "append")

    def upsert(self, member):
        number = self.dice.choice(sorted(member.people)[:4])
        self.said(person := Person(number, next(self.numbers), self.dice.choice(model.CITIES)))
        self.write(member, [person], "upsert")

    def visit(self, member, guest=None):
        """Equal rows for a table with no key, which others may be appending too."""
        self.said(guest := guest or f"Guest{self.dice.randrange(3)}x", count := self.dice.randint(1, 3))
        member.tv.ingest("visits", [{"guest": guest}] * count, mode="append")
        self.record(member, "visit", guest, count)

    def ban(self, member):
        """Forget a guest. The first one stays, so that the table has rows."""
        if guests := sorted(set(member.knows.visits()) - {"Guest0x"}):
            self.said(guest := self.dice.choice(guests))
            self.do(member, f"""tv.forget("visits", where="guest = '{guest}'")""")
            self.learn(member)
            self.record(member, "ban", guest)
            self.check_erased(member.tv.path, member.knows)

    def spare(self, member):
        """Those who can go. The first person stays, so that there is always an example."""
        return [number for number in sorted(member.people) if number != 0]

    def remove(self, member):
        if numbers := self.spare(member):
            self.said(number := self.dice.choice(numbers))
            self.write(member, [each for each in member.people.values() if each.number != number], "replace")
            self.record(member, "row", number, None)

    def reshape(self, member):
        """Rename a column, or change the primary key. Each happens once in a history."""
        kind = self.dice.choice(["column", "key"] if BY_EMAIL.isdisjoint(self.tables) else ["column"])
        if not any(each.knows.of(kind) for each in self.team):
            self.said(kind)
            self.record(member, kind, None, "remark" if kind == "column" else "id")
            key = member.knows.setting("key", "email")
            self.write(member, list(member.people.values()), "replace", primary_key=key)

    def ingest_again(self, member):
        """Once all are in step. A verdict that rested on the deleted table's cells would lapse."""
        if BY_EMAIL.isdisjoint(self.tables):
            self.meet()
            member.tv.delete_table("people")
            self.has_deleted_people = True
            key = member.knows.setting("key", "email")
            self.write(member, list(member.people.values()), "replace", primary_key=key, checks=["age < 200"])
            self.meet()

    def snapshot(self, member):
        tv = member.tv
        read = self.dice.choice(
            [tv.get_dataframe("people"), tv.sql("select upper(name) who, age from people")]
        )
        tv.ingest(f"copy{next(self.numbers)}", read)

    def break_a_check(self, member):
        """The rejected instance holds everyone, and changes nothing for readers."""
        rows = self.frame(member, [self.dice.choice(list(member.people.values()))]).assign(age=999)
        with pytest.raises(CheckError):
            member.tv.ingest("people", rows, mode="upsert")

    def experiment(self, member):
        """Another version changes nothing for readers. One with the same builders may be promoted."""
        self.take(self.refresh, member)
        name, version = self.dice.choice(self.tables), f"v{next(self.numbers)}"
        self.said("then builds", name, version)
        if self.dice.random() < 0.5:
            self.build(
                member.tv, name, version=version, extra={"constant": call("work.nothing", x=TABLES[name].x)}
            )
        else:
            self.said("and promotes it")
            self.build(member.tv, name, version=version)
            member.tv.promote(name, version)
        self.refresh(member)

    def change_model(self, member):
        self.take(self.refresh, member)
        self.build(member.tv, "kept", model=f"mine{next(self.numbers)}")
        assert self.calls.take() == []

    def edit_the_file(self, member):
        self.style.write_text(f"style{next(self.numbers)}")
        self.refresh(member)

    def refresh(self, member):
        for name in self.tables:
            if name not in member.tv.get_tables():
                self.build(member.tv, name)
        member.tv.refresh()
        made = {tuple(each) for each in self.calls.take()}
        assert not (again := made & member.knows.calls - self.unsure), (
            f"calls on record were made again: {again}"
        )
        member.knows.calls |= made
        self.check_tables(member)

    def build(self, tv, name, model="mine", extra=None, **options):
        table = TABLES[name]
        arguments = {"table": name, "key": "<<self.key>>", "x": table.x}
        column = call("work.tag", **arguments)
        if name == "cards":
            column = call("work.card", **arguments, folder="~artifact_folder~").options(
                dtypes={"u": "artifact_string"}
            )
        elif name == "agent":
            column = call("work.agent", **arguments, url=self.server.url)
        elif name == "summed":
            column = summarise("{x}", prompt="Sum it up.", model="openai/summing", base_url=self.server.url)
        elif name == "filed":
            column = call("work.filed", **arguments, path=str(self.style))
        elif name == "kept":
            column = llm("<<self.key>> {x}", model=f"openai/{model}", base_url=self.server.url)
            column = column.options(keep_answers=True)
        elif table.shared:
            tv.build("shots", rows=SHOTS, primary_key="email")
            fields = {"model": "openai/gpt-4o-mini", "base_url": self.server.url, "examples": "<<shots>>"}
            column = llm(f"<<self.key>> {table.x}", **fields)
        rows = {"rows": table.query, "primary_key": "k"} if table.query else {"rows": "people"}
        tv.build(name, **rows, columns={"u": column, **(extra or {})}, **options)

    def correct(self, member):
        self.take(self.refresh, member)
        name = self.dice.choice([each for each in self.tables if each != "cards"])
        if inputs := TABLES[name].inputs(list(member.people.values())):
            key, value = self.dice.choice(sorted(inputs)[:3]), f"fix{next(self.numbers)}x"
            self.said("then corrects", name, key, value)
            member.tv.correct(name, key, "u", value)
            self.record(member, "verdict", (name, key), (value, inputs[key]))

    def forget(self, member):
        if not (numbers := self.spare(member)):
            return
        person = member.people[self.dice.choice(numbers)]
        key = person.email if member.knows.setting("key", "email") == "email" else person.number
        by_condition = self.dice.random() < 0.25
        self.said(person.number, "where" if by_condition else "")
        self.do(
            member,
            f'tv.forget("people", where="age = {person.age}")'
            if by_condition
            else f'tv.forget("people", [{key!r}])',
        )
        if by_condition:
            self.learn(member)
        self.record(member, "forget", person.number)
        member.knows.drop_forgotten_calls()
        self.spare_only_what_can_be_shown(member)
        self.check_erased(member.tv.path, member.knows)

    def spare_only_what_can_be_shown(self, member):
        """An untraced query whose source is deleted runs on today's rows. Any other row may be theirs."""
        if self.has_deleted_people:
            people = [each for each in member.people.values() if each.number not in member.knows.forgotten]
            for name in (name for name in self.tables if not TABLES[name].is_traced):
                stay = TABLES[name].inputs(people)
                self.unsure |= {c for c in member.knows.calls if c[0] == name and c[1] not in stay}

    def pull(self, member):
        self.do(member, "tv.pull()")
        self.learn(member)
        self.check_erased(member.tv.path, member.knows)

    def push(self, member):
        self.do(member, "tv.push()")
        self.learn(member)
        self.remote = Knowledge(dict(member.knows.events), set(member.knows.calls))
        self.check_erased(member.tv.path, member.knows)
        if self.remote.forgotten:
            unpack(self.folder / "remote", unpacked := self.folder / f"unpacked{next(self.numbers)}")
            self.check_erased(unpacked, self.remote)

    def tidy(self, member):
        name = self.dice.choice([each for each in ("people", *self.tables) if each in member.tv.get_tables()])
        self.said(name)
        listed = member.tv.get_table_instances(name)
        latest = {member.tv.get_descriptions(name, each)["version"]: each for each in listed}
        for each in listed:
            if each not in latest.values():
                member.tv.delete_instance(name, each)
        self.record(member, "tidy", name)
        self.keep_shown_calls(member, name)

    def do(self, member, action):
        """Perhaps after the same action was killed at some step."""
        if self.dice.random() < self.kills:
            self.said("killed at", at := self.dice.randrange(1, 150))
            command = [sys.executable, "-c", KILLED, str(self.folder), member.name, str(at), action]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            assert subprocess.run(command, env=environment, check=False).returncode in (0, -9, 9)
            member.tv = TableVault(member.tv.path, member.name)
        eval(action, {"tv": member.tv})

    def learn(self, member):
        member.knows.learn(self.remote)
        for each in member.knows.of("tidy"):
            self.keep_shown_calls(member, each.subject)

    def keep_shown_calls(self, member, name):
        """A deletion erases the calls that no instance uses any more."""
        shown = self.shown(member, name) if name in TABLES and name in member.tv.get_tables() else {}
        member.knows.calls = {c for c in member.knows.calls if c[0] != name or shown.get(c[1]) == c[2]}

    # The checks

    def shown(self, member, name):
        found = cells(member.tv, name)
        if name not in TABLES:
            return sorted(zip(*found.values(), strict=True), key=str)
        values = [each and Path(each).read_text() for each in found["u"]] if name == "cards" else found["u"]
        return dict(zip(found.get("k", found.get("email")), values, strict=True))

    def check(self, member):
        tv, knows = member.tv, member.knows
        found, expected = cells(tv, "people"), knows.people()
        assert sorted(found["id"]) == sorted(expected)
        assert list(found) == list(self.frame(member, []))
        member.people = {}
        for row in zip(*found.values(), strict=True):
            fits = [p for p in expected[row[1]] if (p.email, p.number, p.name, p.city, p.age, p.note) == row]
            assert fits, (row, expected[row[1]])
            member.people[row[1]] = fits[0]
        described = tv.get_descriptions("people", tv.get_table_instances("people", "base")[-1])
        assert list(described["primary_key"]) == [knows.setting("key", "email")]
        if knows.disputed():
            assert tv.status().set_index("table").conflicts["people"], "a conflict does not show"
        if self.has_visits:
            assert sorted(cells(tv, "visits")["guest"]) == knows.visits()
        assert self.calls.take() == []
        assert tv.verify() == []
        for name in set(self.tables) & set(tv.get_tables()):
            self.check_sources(member, name)

    def check_tables(self, member):
        people = list(member.people.values())
        if self.has_visits:
            greetings = [f"hello {each}" for each in cells(member.tv, "visits")["guest"]]
            assert cells(member.tv, "greetings")["u"] == greetings
        for name in self.tables:
            table, shown = TABLES[name], self.shown(member, name)
            inputs, shared = table.inputs(people), table.shared and table.shared(people)
            shared = [self.style.read_text()] if name == "filed" else shared
            assert shown.keys() == inputs.keys(), name
            for key, x in inputs.items():
                assert shown[key] in member.knows.cells(name, key, x, model.answer(x, shared)), (name, key)

    def check_sources(self, member, name):
        """Of the last row, however stale: the people whom `explain` names are those in its cell."""
        computed = {
            key: each for key, each in self.shown(member, name).items() if str(each).startswith("tag")
        }
        if not computed or not TABLES[name].is_traced:
            return
        key = list(computed)[-1]
        waiting, sources = [member.tv.explain(name, key, "u")], []
        for each in waiting:
            waiting += each.inputs
            sources += [each] if (each.table, each.column) == ("people", "name") else []
        if not any(each.deleted for each in waiting):
            own = computed[key].partition(" like ")[0]
            assert model.names_in([each.value for each in sources]) == model.names_in(own), (name, key)

    def check_erased(self, folder, knows):
        secrets = [each for number in knows.forgotten for each in model.secrets_of(number)]
        secrets += [each.subject for each in knows.of("ban")]
        secrets += [each.value[0] for each in knows.erased_verdicts()]
        found = traces(folder, *secrets) if secrets else {}
        assert not found, found
