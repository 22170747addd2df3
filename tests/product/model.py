"""What a team's vaults must hold, in plain Python. Nothing here imports TableVault.

Each write is an event that remembers which events its vault knew. A vault's people and verdicts follow from
the events that it knows, and its other tables are computed from those from scratch.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

COUNTRIES = {"Oslo": "Norway", "Rome": "Italy"}
CITIES = [*COUNTRIES, "Lima"]


@dataclass(frozen=True)
class Person:
    number: int
    edit: int
    city: str

    @property
    def email(self):
        return f"p{self.number}x@example.org"

    @property
    def name(self):
        return f"Name{self.number}v{self.edit}x"

    @property
    def age(self):
        """Each person has their own."""
        return 20 + self.number * 37 % 61

    @property
    def note(self):
        return f"Note{self.number}x"


def secrets_of(number):
    return [f"p{number}x@", f"name{number}v", f"note{number}x"]


def names_in(value):
    return {name.lower() for name in re.findall(r"name\d+v\d+x", str(value), re.IGNORECASE)}


def people_in(value):
    return {int(name[4 : name.index("v")]) for name in names_in(value)}


def _by_city(people):
    groups = defaultdict(list)
    for each in people:
        groups[each.city].append(each)
    return groups


def _oldest(people):
    return [max(group, key=lambda each: each.age).name for group in _by_city(people).values()]


def _names_by_city(people):
    return {city: " ".join(sorted(each.name for each in group)) for city, group in _by_city(people).items()}


def shots(people):
    return sorted(each.name for each in people if each.number in (0, 1))


@dataclass(frozen=True)
class Table:
    """A table made from `people`. Each row has one input, `x`, from which a call makes its column `u`."""

    query: str | None
    """Its rows, with the key `k`. None for those of `people`."""
    inputs: Callable[[list[Person]], dict]
    """Each row's input, by its key."""
    x: str = "<<self.x[index]>>"
    is_traced: bool = True
    """`explain` names just the people in a row's input."""
    shared: Callable[[list[Person]], list] | None = None
    """An input that all its rows read."""


_NAMES = Table("select email k, name x from people", lambda people: {p.email: p.name for p in people})
TABLES = {
    "loud": Table(None, lambda people: {p.email: p.name for p in people}, "<<people.name[self.key]>>"),
    "old": Table(
        "select age k, upper(name) x from people where age >= 40",
        lambda people: {p.age: p.name.upper() for p in people if p.age >= 40},
    ),
    "abroad": Table(
        "select email k, name || ' ' || country x from people join cities using (city)",
        lambda people: {p.email: f"{p.name} {COUNTRIES[p.city]}" for p in people if p.city in COUNTRIES},
    ),
    "owned": Table(
        "select age k, email as owner from people",
        lambda people: {p.age: p.name for p in people},
        "<<people.name[email::<<self.owner[index]>>]>>",
    ),
    "groups": Table(
        "select city k, string_agg(name, ' ' order by name) x from people group by city", _names_by_city
    ),
    "oldest": Table(
        "select x k, x from (select arg_max(name, age) x from people group by city) group by x",
        lambda people: {name: name for name in _oldest(people)},
        is_traced=False,
    ),
    "adults": Table(
        "select email k, name x from people except select email, name from people where age < 30",
        lambda people: {p.email: p.name for p in people if p.age >= 30},
        is_traced=False,
    ),
    "cards": _NAMES,  # its cells are files
    "asked": replace(_NAMES, shared=shots),
    "agent": _NAMES,  # a step, then two turns with a tool between
    "kept": _NAMES,  # its answers outlast a change of model
    "summed": _NAMES,  # a recipe
    "filed": _NAMES,  # its function opens a file
}


def answer(x, shared=None):
    return f"tag {x}" if shared is None else f"tag {x} like {' '.join(shared)}"


@dataclass(frozen=True)
class Event:
    id: int
    kind: str
    """`row`, `verdict`, `forget`, `key`, `column`, `visit`, `ban`, or `tidy` for deleting old instances."""
    subject: object
    value: object
    seen: frozenset


@dataclass
class Knowledge:
    """Of one vault, or of the remote."""

    events: dict = field(default_factory=dict)
    calls: set = field(default_factory=set)
    """Those that it must have on record, as (table, key, answer)."""

    def add(self, number, kind, subject, value=None):
        self.events[number] = Event(number, kind, subject, value, frozenset(self.events))

    def learn(self, other):
        """Gives the events that were news."""
        news = [each for number, each in other.events.items() if number not in self.events]
        self.events |= other.events
        self.calls |= other.calls
        self.drop_forgotten_calls()
        return news

    def drop_forgotten_calls(self):
        self.calls = {each for each in self.calls if self.forgotten.isdisjoint(people_in(each))}

    def of(self, kind):
        return [each for each in self.events.values() if each.kind == kind]

    @property
    def forgotten(self):
        return {each.subject for each in self.of("forget")}

    def heads(self, kind):
        """By subject: the writes that no other known write of it had seen. Two of them are a conflict."""
        groups = defaultdict(list)
        for each in self.of(kind):
            groups[each.subject].append(each)
        return {
            subject: [each for each in group if not any(each.id in other.seen for other in group)]
            for subject, group in groups.items()
        }

    def people(self):
        """By number: the rows of which `people` must have one. A change outlasts a removal that missed it."""
        rows = {
            number: {each.value for each in heads} - {None} for number, heads in self.heads("row").items()
        }
        return {number: each for number, each in rows.items() if each and number not in self.forgotten}

    def disputed(self):
        """The people whom two vaults changed, unless someone has since written the whole table."""
        rewrites = self.of("rewrite")
        return [
            number
            for number, heads in self.heads("row").items()
            if len(self.people().get(number, ())) > 1
            and not any(sum(head.id in each.seen for head in heads) > 1 for each in rewrites)
        ]

    def visits(self):
        """The rows of a table with no key: every one that anyone appended, but those of forgotten guests."""
        banned = {each.subject for each in self.of("ban")}
        rows = (each.subject for each in self.of("visit") for _ in range(each.value))
        return sorted(each for each in rows if each not in banned)

    def setting(self, kind, first):
        return next((each.value for each in self.of(kind)), first)

    def erased_verdicts(self):
        return [each for each in self.of("verdict") if self.forgotten & people_in(each.value[1])]

    def cells(self, table, key, x, from_scratch):
        """The values that a cell may have: a verdict's, while its row's input is what its author saw."""
        heads = self.heads("verdict").get((table, key), ())
        return {each.value[0] if each.value[1] == x else from_scratch for each in heads} or {from_scratch}
