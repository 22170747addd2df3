import sys

import pytest

from tablevault.builders.python.fingerprint import fingerprint
from tablevault.errors import BuilderError


def digest(source, function="f", **others):
    return fingerprint({"m": source, **others}, "m", function).digest


def digests(source, others, *values):
    """The digest with each value put in place of `§`."""
    return [
        digest(
            source.replace("§", value), **{name: text.replace("§", value) for name, text in others.items()}
        )
        for value in values
    ]


USES_C = "C = {}\ndef f(): return C\n"

COUNTED = {
    "body": "def f(): return §",
    "helper": "def g(): return §\ndef f(): return g()",
    "constant": "A = §\nB = A + 1\ndef f(): return B",
    "method": "class K:\n def m(self): return §\ndef f(): return K().m()",
    "base class": "class B: x = §\nclass K(B): pass\ndef f(): return K.x",
    "decorator": "def d(g): return lambda: g() + §\n@d\ndef f(): return 0",
    "default": "N = §\ndef f(N=N): return N",
    "docstring": "def f():\n 'say §'",
    "module docstring that is read": "'say §'\ndef f(): return __doc__",
    "installed import": "import package§ as p\ndef f(): return p.x",
    "installed star": "from package§ import *\ndef f(): return x",
    "item": USES_C + "C['x'] = §",
    "method call": USES_C + "C.update(x=§)",
    "kept result": USES_C + "other = C.setdefault('x', §)",
    "deletion": USES_C + "del C[§]",
    "in-place operator": USES_C + "D = C\nD |= {'x': §}",
    "global": "N = 0\ndef setup():\n global N\n N = §\nsetup()\ndef f(): return N",
    "global never bound": "def setup():\n global N\n N = §\nok = setup()\ndef f(): return N",
    "constant made mutable": "N = 0\ndef s():\n global N\n N = []\ns()\nN.append(§)\ndef f(): return N",
    "alias": USES_C + "A = C\nA['x'] = §",
    "chained assignment": "A = C = {}\nA['x'] = §\ndef f(): return C",
    "alias in a container": USES_C + "box = []\nbox.append(C)\nbox[0]['x'] = §",
    "alias from a function": USES_C + "def get(): return C\nget()['x'] = §",
    "alias in a class body": USES_C + "class K:\n c = C\n c['x'] = §",
    "function run by a class body": USES_C + "class K:\n def m(): C['x'] = §\n y = m()",
    "mutable default": "def g(seen=[]): return seen\ng().append(§)\ndef f(): return g()",
    "function attribute": "def g(): pass\ng.x = §\ndef f(): return g.x",
    "registry": USES_C + "def add(g): C[g.__name__] = g\n@add\ndef other(): return §",
    "decorator that calls": USES_C + "def now(g): g()\n@now\ndef other(): C['x'] = §",
    "subclass": "class B: pass\nclass K(B): x = §\ndef f(): return B.__subclasses__()",
    "dispatch": "import functools\n@functools.singledispatch\ndef f(x): pass\n"
    "@f.register\ndef _(x: int): return §",
    "seed": "import random\nrandom.seed(§)\ndef f(): return random.random()",
    "seed in a helper": "import random\ndef s(): random.seed(§)\nok = s()\ndef f(): return 0",
    "draw": "import random\nx = random.sample(range(9), §)\ndef f(): return random.random()",
    "environment": "import os\nos.environ['A'] = '§'\ndef f(): return 0",
    "setting behind a name": "import decimal\nc = decimal.getcontext()\nc.prec = §\ndef f(): return 0",
    "defaultdict": "import collections\nC = collections.defaultdict(int)\nx = C[§]\ndef f(): return C",
    "if": "N = 0\nif §: N = 1\ndef f(): return N",
    "try": "try:\n import x as N\nexcept ImportError:\n N = §\ndef f(): return N",
    "for": USES_C + "for c in [C]: c['x'] = §",
    "walrus": "[N := § for _ in 'a']\ndef f(): return N",
    "match": "match §:\n case N: pass\ndef f(): return N",
    "else of the main guard": "if __name__ == '__main__': pass\nelse: N = §\ndef f(): return N",
    "first iterable": "x = [§]\ndef f(): return [x for x in x]",
    "class variable": "x = §\ndef f():\n class K: x = x\n return K",
    "method skips its class": "x = §\nclass K:\n x = 0\n def m(self): return x\ndef f(): return K",
    "forward reference": "class I: x = §\nclass K: i: 'list[I]'\ndef f(): return K",
    "forward reference in an alias": "class I: x = §\nA = list['I']\ndef f(): return A",
    "pandas eval": "import pandas as pd\nLIMIT = §\ndef f(): return pd.eval('LIMIT + 1')",
    "table in SQL": "import duckdb\nrates = make(§)\ndef f(): return duckdb.sql('from rates')",
    "table in given SQL": "import duckdb\nc = duckdb.connect()\nrates = make(§)\ndef f(q): return c.sql(q)",
    "pandas query": "LIMIT = §\ndef f(df): return df.query('a > @LIMIT')",
    "format": "W = §\ndef f(x): return f'{x:{W}}'",
    "globals": "N = §\ndef f(): return globals()['N']",
    "eval": "N = §\ndef f(): return eval('N')",
    "top-level vars": "vars()['N'] = §\ndef f(): return N",
    "sys.modules": "import sys\nN = §\ndef f(): return sys.modules[__name__].N",
    "function globals": "N = §\ndef f(): return f.__globals__['N']",
}

COUNTED_ACROSS = {
    "import": ("import a\ndef f(): return a.N", "N = §"),
    "import as": ("import a as b\ndef f(): return b.N", "N = §"),
    "from": ("from a import N as M\ndef f(): return M", "N = §"),
    "star": ("from a import *\ndef f(): return N", "N = §"),
    "star list": ("N1 = 0\nfrom a import *\ndef f(): return N1", "N1 = N2 = 5\n__all__ = ['N§']"),
    "inside a function": ("def f():\n import a\n return a.N", "N = §"),
    "from inside a function": ("def f():\n from a import N\n return N", "N = §"),
    "global import": ("def s():\n global a\n import a\ns()\ndef f(): return a.N", "N = §"),
    "cycle": ("import a\nN = §\ndef f(): return a.g()", "import m\ndef g(): return m.N"),
    "re-export": ("from a import f", "def f(): return §"),
    "patch": ("N = 0\nimport a\ndef f(): return N", "import m\nm.N = §"),
    "late patch": ("N = 0\ndef f():\n import a\n return N", "import m\nm.N = §"),
    "conditional patch": ("N = 0\nif § > 1: import a\ndef f(): return N", "import m\nm.N = 1"),
    "patch of a helper": ("import a\na.N = §\ndef f(): return a.g()", "N = 0\ndef g(): return N"),
    "getattr": ("import a\ndef f(n): return getattr(a, n)", "N = §"),
    "module as a value": ("import a\nb = a\ndef f(): return b.N", "N = §"),
    "module __getattr__": ("import a\ndef f(): return a.N", "def __getattr__(n): return §"),
    "importlib": ("import importlib\ndef f(): return importlib.import_module('a').N", "N = §"),
    "computed import": ("from importlib import import_module as i\ndef f(n): return i(n).N", "N = §"),
    "__import__": ("def f(): return __import__('a').N", "N = §"),
    "exec": ("def f(): exec('import a')", "N = §"),
}

BASE = """
import re, random
from dataclasses import dataclass
import a
PROMPT = "say"
TABLE = {"x": 1}
@dataclass
class Item:
    n: int
def helper(text): return re.sub("a", PROMPT, text)
def f(text):
    other = [x for x in text]
    return helper(text), TABLE["unused"], Item(1), a.N, other
"""

UNRELATED = [
    "# note §",
    "def unused(): return §, TABLE, helper, globals()",
    "def unused(item: list[Item], n=§): pass",
    "other = text = x = §",
    "import package§",
    "from dataclasses import field as field§",
    "OTHER = re.compile('§')",
    "OTHER = PROMPT.upper() * §",
    "OTHER = helper('§')",
    "OTHER = TABLE['x'] + §",
    "OTHER = {}\nOTHER['x'] = §",
    "import openai\nclient = openai.OpenAI(timeout=§)",
    "@dataclass\nclass Other:\n item: Item\n def m(self): return TABLE, §",
    "import functools\n@functools.lru_cache(§)\ndef unused(): return TABLE",
    "def plain(g): return g\n@plain\ndef unused(): return §",
    "try:\n import package§\nexcept ImportError:\n pass",
    "if __name__ == '__main__':\n TABLE['x'] = §",
]


@pytest.mark.parametrize("source", COUNTED.values(), ids=COUNTED)
def test_a_change_that_the_function_can_see_counts(source):
    first, second = digests(source, {}, "1", "2")
    assert first != second


@pytest.mark.parametrize(("source", "other"), COUNTED_ACROSS.values(), ids=COUNTED_ACROSS)
def test_a_change_counts_across_modules(source, other):
    first, second = digests(source, {"a": other}, "1", "2")
    assert first != second


@pytest.mark.parametrize("addition", UNRELATED)
def test_unrelated_code_does_not_count(addition):
    changed = digests(BASE + addition, {"a": "'About §.'\nN = 1\nM = §"}, "1", "2")
    assert changed == [digest(BASE, a="N = 1")] * 2


def test_layout_and_quotes_do_not_count():
    assert digest("def f(a,b):return {'x':u'y' 'z',1:0x10}") == digest(
        '\ufeffdef f(\r\n  a,\r\n  b,\r\n):\r\n  # why\r\n  return ({"x": "yz", 1: 16})\r\n'
    )


def test_equal_values_of_other_types_differ():
    assert len(set(digests("def f(): return §", {}, "1", "1.0", "True", "'1'", "b'1'", "1j", "None"))) == 7


def test_independent_definitions_may_be_reordered():
    parts = [
        "A = re.compile('a')",
        "B = re.compile('b')",
        "@dataclasses.dataclass\nclass K: x: int",
        "def g(): return A",
        "def f(): return g(), B, K",
    ]
    assert digest("\n".join(["import re, dataclasses", *parts])) == digest(
        "\n".join(["import dataclasses, re", *reversed(parts)])
    )


@pytest.mark.parametrize(
    ("start", "first", "second"),
    [
        ("", "N = 1", "N = 2"),
        ("M = 1", "M = 2", "N = M"),
        ("N = []", "N.append(1)", "N.append(2)"),
        ("C = {'x': 0}", "C['x'] = 1", "N = C['x']"),
        ("import random", "random.seed(1)", "N = random.random()"),
        ("import math", "math.pi = 3", "from math import pi as N"),
        ("import a", "a.N = 2", "from a import N"),
        ("import a", "a.N = 2", "from a import *"),
        ("", "N = 2", "from a import *"),
        ("from a import L as N", "import b", "import c"),
    ],
)
def test_the_order_of_dependent_statements_counts(start, first, second):
    others = {"a": "N = 1\nL = []", "b": "import a\na.L.append(1)", "c": "import a\na.L.append(2)"}
    end = "def f(): return N"
    assert digest(f"{start}\n{first}\n{second}\n{end}", **others) != digest(
        f"{start}\n{second}\n{first}\n{end}", **others
    )


@pytest.mark.parametrize(
    "source",
    [
        "import §\ndef f(): return §.N",
        "import § as h\ndef f(): return h.N",
        "from § import N\ndef f(): return N",
        "from § import *\ndef f(): return N",
        "def f():\n import §\n return §.N",
        "import §, logging\nlog = logging.getLogger(__name__)\ndef f(): return §.N, log",
    ],
)
def test_module_names_do_not_count(source):
    before = fingerprint({"m": source.replace("§", "a"), "a": "N = 1"}, "m", "f")
    after = fingerprint({"main": source.replace("§", "z"), "z": "N = 1"}, "main", "f")
    assert before.digest == after.digest


def test_swapping_the_text_of_two_modules_counts():
    source = "import a, b\ndef f(): return a.N - b.N"
    assert digest(source, a="N = 1", b="N = 2") != digest(source, a="N = 2", b="N = 1")


def test_a_file_name_that_is_read_counts():
    source = "def f(): return __file__"
    assert digest(source) != fingerprint({"other": source}, "other", "f").digest


def test_the_function_may_be_renamed():
    assert digest("def f(n): return f(n - 1)") == digest("def g(n): return g(n - 1)", "g")


@pytest.mark.parametrize(
    "source", ["def §(): return §.__name__", "import d\n@d.d\ndef §(): pass", "def §(): return globals()"]
)
def test_a_function_name_that_can_be_seen_counts(source):
    assert digest(source.replace("§", "f")) != digest(source.replace("§", "g"), "g")


def test_two_functions_of_a_module_that_counts_whole_differ():
    source = "def f(): return eval('1')\ndef g(): return eval('2')"
    assert digest(source, "f") != digest(source, "g")


def test_needed_modules_and_packages_are_listed():
    modules = {
        "m": "import os.path, unused, numpy.linalg\ndef f():\n import late\ndef g():\n import broken",
        "unused": "from pandas import DataFrame",
        "late": "import deeper",
        "deeper": "",
        "broken": "def (",
    }
    result = fingerprint(modules, "m", "f")
    assert result.modules == ("deeper", "late", "m", "unused")
    assert result.imports == ("numpy", "pandas")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(a, *b, c=1): pass", False),
        ("async def f(a): pass", False),
        ("def f(**k): pass", True),
        ("@d\ndef f(a): pass", True),
        ("def f(a): pass\nf = d(f)", True),
        ("f = lambda a: a", True),
        ("from json import loads as f", True),
        ("globals()['f'] = print", True),
    ],
)
def test_takes_any_keyword(source, expected):
    assert fingerprint({"m": source}, "m", "f").takes_any_keyword is expected


def test_errors_name_the_place_and_near_names():
    with pytest.raises(BuilderError, match=r"^code/a\.py, line 3: "):
        digest("import a\ndef f(): pass", a="\n\ndef (")
    with pytest.raises(BuilderError, match=r"^code/m\.py"):
        digest("def f(): pass\0")
    with pytest.raises(BuilderError, match=r'no code module "helper"\. Did you mean "helpers"'):
        fingerprint({"helpers": ""}, "helper", "f")
    with pytest.raises(BuilderError, match=r'no function "clasify"\. Did you mean "classify"'):
        digest("def classify(): pass", "clasify")


def test_no_code_runs(tmp_path):
    digest(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(): pass")
    assert list(tmp_path.iterdir()) == []


def test_long_chains_do_not_overflow_the_stack():
    chain = "".join(f"def g{n}(): return g{n + 1}()\n" for n in range(2000))
    source = chain + "def g2000(): return " + "1 + " * 800 + "§\ndef f(): return g0()"
    first, second = digests(source, {}, "1", "2")
    assert first != second


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters are new in 3.12")
def test_type_parameters_and_aliases_count():
    for source in ("class B: x = §\ndef f[T: B](x: T): pass", "type A = list[§]\ndef f(x: A): pass"):
        first, second = digests(source, {}, "1", "2")
        assert first != second


PINNED = {
    "def f(): pass": "d4ce53570ca4a9edd7d6027f5ba7607438da85323631bc06c8d45fe5783724d7",
    BASE: "662a26dc35b9d926b06c268f7047c71ad45f851e9a9b86d0a9c86488ce60adf7",
    r"""def f(x, w): return f"{x!r:>{w}} {x=} {{}}" "é\N{BULLET}" """
    r"""f'{x:{w}.{w}f}{x:}' """
    r"""f"" f'{x:\x41}{x = :3}'""": "9022d7987b535eee2aafcaeaedd8412d4f6aa0a4fda163654da7dbded025be19",
    """
from __future__ import annotations
import random
random.seed(1)
class K(dict, metaclass=type):
    '''Two
    lines.'''
async def f(a, /, b=1e3, *c, d, e=..., **g) -> "K":
    async with a as (x, *y):
        yield {**g, 1: [i async for i in b if (j := i)][::2]}
    match a:
        case {"k": [1, *_], **rest} | K(x=None, y=rest): pass
    try: del a.b
    except* ValueError as error: raise lambda: -2j from error
""": "be6254dce7ddb860c477b5d0a8d80177fdc747f017ec927d945398c200501a74",
}


@pytest.mark.parametrize(("source", "expected"), PINNED.items(), ids=range(len(PINNED)))
def test_digests_are_the_same_on_every_python(source, expected):
    assert digest(source, a="N = 1") == expected


@pytest.mark.parametrize("imported", ["rates", "*"])
def test_sql_sees_a_table_from_another_module(imported):
    source = f"import duckdb\nfrom data import {imported}\ndef f(): return duckdb.sql('from rates')"
    assert len(set(digests(source, {"data": "rates = make(§)"}, "1", "2"))) == 2


def test_sql_leaves_unrelated_functions_out():
    source = "import duckdb\ndef g(): return §\ndef f(): return duckdb.sql('select 1')"
    assert len(set(digests(source, {}, "1", "2"))) == 1
