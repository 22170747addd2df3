"""Runs ordinary scripts twice, with one thing changed, and compares the cell with what the function returns.

The thing that changes from 1 to 2 is a `§` in the script, or else what the script reads from outside: a
file, the variable SETTING or its first argument. `# name.py` starts another file.
"""

import csv
import decimal
import importlib
import os
import random
import re
import runpy
import sys
import textwrap
import warnings

import pytest
from support import cells, write_docs

from tablevault import BuilderError, TableVaultWarning

START = """\
import csv, dataclasses, decimal, enum, functools, json, logging, os, random, re, sys, textwrap, typing
from pathlib import Path
import pydantic, shop
from tablevault import call
"""
END = """
tv.build("out", rows="docs", columns={"x": call(f, t="<<docs.text[self.key]>>")})
"""
INSTALLED = """
FILTERS = {}
rate = 0
def register_filter(function): FILTERS[function.__name__] = function; return function
def render(name, text): return FILTERS[name](text)
def price(): return rate
class Template:
    def __init__(self, text): self.text = text
class Vocabulary:
    def __init__(self, path): self.words = open(path).read()
"""
READ = "Path('value.txt').read_text()"

TRACKED = {
    "class attribute from a file": f"class C: p = {READ}\ndef f(t): return C.p",
    "class attribute from the environment": "class C: p = os.environ['SETTING']\ndef f(t): return C.p",
    "class attribute from an argument": "class C: p = sys.argv[1] if sys.argv[1:] else ''\n"
    "def f(t): return C.p",
    "class attribute from a helper": f"def get(): return {READ}\nclass C: p = get()\ndef f(t): return C.p",
    "class attribute from another": "class C:\n path = Path(__file__).parent / 'value.txt'\n"
    " p = f'Say {path.read_text()}'\ndef f(t): return C.p",
    "class attribute changed in the body": "class C:\n p = json.load(open('value.json'))\n p.append(0)\n"
    "def f(t): return str(C.p)",
    "comprehension in a class": "class C: p = [x.strip() for x in open('value.txt')]\n"
    "def f(t): return C.p[0]",
    "with in a class": "class C:\n with open('value.txt') as file: p = file.read()\n del file\n"
    "def f(t): return C.p",
    "if in a class": "class C:\n if os.getenv('SETTING') == '1': p = 'a'\n else: p = 'b'\n"
    "def f(t): return C.p",
    "nested class": f"class C:\n class D: p = {READ}\ndef f(t): return C.D.p",
    "inherited attribute": f"class B: p = {READ}\nclass C(B): pass\ndef f(t): return C.p",
    "class in a function": f"def make():\n class C: p = {READ}\n return lambda t: C.p\nf = make()",
    "class keyword": "class B:\n def __init_subclass__(cls, p): cls.p = p\n"
    f"class C(B, p={READ}): pass\ndef f(t): return C.p",
    "default of a method": f"class C:\n def m(self, p={READ}): return p\ndef f(t): return C().m()",
    "default of a function": f"def f(t, p={READ}): return p",
    "default that tests the arguments": "def f(t, p='1' in sys.argv): return str(p)",
    "dataclass default": "@dataclasses.dataclass\nclass C: n: int = int(os.getenv('SETTING', 0))\n"
    "def f(t): return C().n",
    "dataclass field": f"@dataclasses.dataclass\nclass C: p: str = dataclasses.field(default={READ})\n"
    "def f(t): return C().p",
    "named tuple default": f"class C(typing.NamedTuple): p: str = {READ}\ndef f(t): return C().p",
    "pydantic default": f"class C(pydantic.BaseModel): p: str = {READ}\ndef f(t): return C().p",
    "pydantic description": f"class C(pydantic.BaseModel): p: str = pydantic.Field(description={READ})\n"
    "def f(t): return str(C.model_json_schema())",
    "pydantic choices": f"class C(pydantic.BaseModel): p: typing.Literal[tuple({READ}.split())]\n"
    "def f(t): return str(C.model_json_schema())",
    "enum member": f"class C(enum.Enum):\n A = {READ}\n B = 'b'\ndef f(t): return C.A.value",
    "library object in a class": f"class C: p = shop.Template({READ})\ndef f(t): return C.p.text",
    "pattern in a class": f"class C: p = re.compile({READ})\ndef f(t): return C.p.pattern",
    "argument of a decorator": "def add(p):\n return lambda g: functools.wraps(g)(lambda t: g(t) + p)\n"
    f"@add({READ})\ndef f(t): return t",
    "decorator that reads a file": f"def add(g):\n p = {READ}\n"
    " return functools.wraps(g)(lambda t: g(t) + p)\n"
    "@add\ndef f(t): return t",
    "class attribute from a cached helper": f"@functools.cache\ndef get(): return {READ}\n"
    "class C: p = get().upper()\ndef f(t): return C.p",
    "class attributes unpacked": f"class C: p, q = {READ}, 0\ndef f(t): return C.p",
    "class attribute from mapped files": "class C: p = list(map(Path.read_text, [Path('value.txt')]))\n"
    "def f(t): return C.p[0]",
    "class attribute from expanded text": "class C: p = os.path.expandvars('$SETTING')\ndef f(t): return C.p",
    "class attribute from a renamed import": "from os import environ as env\n"
    "class C: p = {'a': env.get('SETTING')}\ndef f(t): return C.p['a']",
    "class attribute from a table": "import pandas as pd\n"
    "class C: p = pd.read_csv('value.txt').columns.tolist()\ndef f(t): return C.p[0]",
    "model configuration": "class C(pydantic.BaseModel):\n"
    f" model_config = pydantic.ConfigDict(title={READ})\ndef f(t): return C.model_json_schema()['title']",
    "docstring from a file": f"class C: __doc__ = {READ}\ndef f(t): return C.__doc__",
    "described parameter": f"def g(p: typing.Annotated[str, {READ}]): pass\n"
    "def f(t): return str(g.__annotations__)",
    "default of a lambda in a class": f"class C: g = staticmethod(lambda p={READ}: p)\n"
    "def f(t): return C.g()",
    "constant from a file": "P = json.load(open('value.json'))\ndef f(t): return P[0]",
    "constant updated later": "P = {}\ndef f(t): return P['a']\nP.update(a=§)",
    "constant set by a function": "def setup():\n global P\n P = §\nsetup()\ndef f(t): return P",
    "closure": "def make(n): return lambda t: t * n\nf = make(§)",
    "partial": "def g(t, n): return t * n\nf = functools.partial(g, n=§)",
    "attribute of a function": "def f(t): return f.n\nf.n = §",
    "docstring as a prompt": "def f(t):\n '''Say §.'''\n return f.__doc__",
    "table of handlers": "H = {}\ndef on(g):\n H[g.__name__] = g\n return g\n@on\ndef a(): return §\n"
    "def f(t): return H['a']()",
    "method found by name": "class C:\n def on_a(self): return §\ndef f(t): return getattr(C(), 'on_a')()",
    "property of a base": "class B:\n @property\n def p(self): return §\nclass C(B): pass\n"
    "def f(t): return C().p",
    "validator": "class C(pydantic.BaseModel):\n n: int\n @pydantic.field_validator('n')\n @classmethod\n"
    " def v(cls, n): return n + §\ndef f(t): return C(n=0).n",
    "another module": "import mine\ndef f(t): return mine.g()\n# mine.py\ndef g(): return §",
    "another module, patched": "import mine\nmine.N = §\ndef f(t): return mine.g()\n"
    "# mine.py\nN = 0\ndef g(): return N",
    "another module's class": "from mine import *\ndef f(t): return C.p\n"
    "# mine.py\nimport os\nclass C: p = os.getenv('SETTING')",
    "import in the function": "def f(t):\n from mine import N\n return N\n# mine.py\nN = §",
    "path set by the script": "sys.path.insert(0, 'extra')\nimport mine\ndef f(t): return mine.N\n"
    "# extra/mine.py\nN = §",
    "replaced builtin": "def len(x): return §\ndef f(t): return len(t)",
    "logger": "log = logging.getLogger(__name__)\ndef f(t):\n log.debug(t)\n return §",
    "cached factory": "@functools.cache\ndef get(): return shop.Template('§')\ndef f(t): return get().text",
    "harmless settings": "import pandas as pd\nsys.path.append('extra')\nos.environ['OTHER'] = 'a'\n"
    "pd.set_option('display.width', 80)\nlogging.getLogger('shop').setLevel(40)\nrandom.seed(0)\n"
    "def unused(): pd.NA = 0\n"
    "def f(t):\n logging.getLogger('shop').debug(os.sep)\n random.Random(0)\n"
    " return int(pd.Series([§]).sum()) + ('absent' in sys.modules)",
    "setting made by the function": "def f(t):\n shop.rate = §\n return shop.price()",
    "setting repeated by the function": "shop.rate = 5\ndef f(t):\n shop.rate = §\n return shop.price()",
    "setting of an unused library": "shop.rate = 5\ndef f(t): return json.dumps(§)",
    "optional import": "def f(t):\n try: import absent\n except ImportError: return §",
}
if sys.version_info >= (3, 14):
    TRACKED["type only for checkers"] = "def f(t: Absent) -> Absent: return §"
# Each with the words that its error must hold.
NOT_COPIED = {
    "arguments read by the function": ("def f(t): return sys.argv[1]", "sys.argv"),
    "subclasses": (
        "class R: pass\nclass A(R): n = §\ndef f(t): return sum(c.n for c in R.__subclasses__())",
        "R.__subclasses__",
    ),
    "own module by name": (
        "def g(): return §\ndef f(t): return getattr(sys.modules[__name__], 'g')()",
        "sys.modules[",
    ),
    "path set by the function": (
        "def f(t):\n sys.path.insert(0, 'extra')\n import mine\n return mine.N\n# extra/mine.py\nN = §",
        '"mine"',
    ),
    "file run by the function": (
        "import runpy\ndef f(t): return runpy.run_path('mine.py')['N']\n# mine.py\nN = §",
        "runpy.run_path",
    ),
    "globals of a function": ("N = §\ndef f(t): return f.__globals__.get('N', 0)", "f.__globals__"),
    "replaced function": (
        "textwrap.fill = lambda t: '§'\ndef f(t): return textwrap.fill(t)",
        "textwrap.fill",
    ),
    "function replaced by a mock": (
        "from unittest import mock\nmock.patch('shop.price', lambda: §).start()\n"
        "def f(t): return shop.price()",
        "shop.price",
    ),
    "replaced method": (
        "from shop import Template\nTemplate.show = lambda self: §\ndef f(t): return Template(t).show()",
        "shop.Template.show",
    ),
    "filter in a table": (
        "from shop import FILTERS, render\nFILTERS['a'] = lambda t: §\ndef f(t): return render('a', t)",
        "shop.FILTERS",
    ),
    "registered filter": (
        "@shop.register_filter\ndef a(t): return §\ndef f(t): return shop.render('a', t)",
        "shop.register_filter",
    ),
    "setting in a setup function": (
        "def setup(): shop.rate = §\nsetup()\ndef f(t): return shop.price()",
        "shop.rate",
    ),
    "setting in another module": (
        "import mine\ndef f(t): return shop.price()\n# mine.py\nimport shop as s\nsetattr(s, 'rate', §)",
        "mine.py, line 2",
    ),
    "decimal precision": (
        "context = decimal.getcontext()\ncontext.prec = §\ndef f(t): return str(decimal.Decimal(1) / 3)",
        "decimal.getcontext",
    ),
    "csv dialect": (
        "csv.register_dialect('mine', delimiter='§')\n"
        "def f(t): return next(csv.reader(['a1b2c'], 'mine'))[0]",
        "csv.register_dialect",
    ),
    "seed": ("random.seed(§)\ndef f(t): return random.random()", "random.seed"),
    "enum member chosen by a helper": (
        "E = enum.Enum\nclass L(E): A, B = '12'\ndef pick(): return L(sys.argv[1])\nclass C: p = pick()\n"
        "def f(t): return C.p.name",
        "sys.argv",
    ),
    "setting in a main function": (
        "def f(t): return shop.price()\ndef main(): shop.rate += §\nif __name__ == '__main__': main()",
        "shop.rate",
    ),
    "table updated": (
        "shop.FILTERS.update(a=lambda t: §)\ndef f(t): return shop.render('a', t)",
        "shop.FILTERS.update",
    ),
}
REFUSED = {
    "class changed later": "class C: p = 0\nC.p = §\ndef f(t): return C.p",
    "parsed arguments": "import argparse\nA = argparse.Namespace(n=§)\ndef f(t): return A.n",
    "client": "client = shop.Template('§')\ndef f(t): return client.text",
    "function found in globals": "def g(): return §\ndef f(t): return globals()['g']()",
}
# The copy makes these reads itself, when it is imported or called.
READ_BY_THE_COPY = {
    "variable set by the script": ("os.environ['OTHER'] = '§'\ndef f(t): return os.getenv('OTHER')"),
    "object that reads a file": (
        f"class S:\n def __init__(self): self.p = {READ}\nclass C: s = S()\ndef f(t): return C.s.p"
    ),
    "library object made from a file": (
        "class C: v = shop.Vocabulary('value.txt')\ndef f(t): return C.v.words"
    ),
    "parser filled in a class": (
        "import configparser\nPath('a.ini').write_text('[a]\\nb=§')\nclass C:\n"
        " p = configparser.ConfigParser()\n p.read('a.ini')\ndef f(t): return C.p['a']['b']"
    ),
    "base that reads a file": (
        f"class B:\n def __init_subclass__(cls): cls.p = {READ}\nclass C(B): pass\ndef f(t): return C.p"
    ),
    "class decorator that reads a variable": (
        "def fill(cls):\n cls.p = os.environ['SETTING']\n return cls\n@fill\nclass C: pass\n"
        "def f(t): return C.p"
    ),
    "loop in a class": (
        "class C:\n p = []\n for line in open('value.txt'): p.append(line)\ndef f(t): return C.p[0]"
    ),
    "postponed annotation": (
        "import mine\ndef f(t): return str(mine.C.model_json_schema())\n# mine.py\n"
        "from __future__ import annotations\nimport os, typing, pydantic\nclass C(pydantic.BaseModel):\n"
        " p: typing.Annotated[str, pydantic.Field(description=os.getenv('SETTING'))]"
    ),
    "file read by the function": f"def f(t): return {READ}",
    "variable read by the function": "def f(t): return os.environ['SETTING']",
    "file read by a default factory": "@dataclasses.dataclass\n"
    f"class C: p: str = dataclasses.field(default_factory=lambda: {READ})\ndef f(t): return C().p",
}


@pytest.fixture
def run_twice(tv, tmp_path, monkeypatch):
    """Gives the warnings, and for each run the cell and what the function returns."""
    write_docs(tv, {1: "a"})
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/shop.py").write_text(INSTALLED)
    (tmp_path / "extra").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(textwrap, "fill", textwrap.fill)
    monkeypatch.setenv("OTHER", "")
    path, state = [str(tmp_path), str(tmp_path / "site-packages"), *sys.path], random.getstate()

    def forget():
        for name in ("mine", "shop"):
            sys.modules.pop(name, None)
        sys.path_importer_cache.pop("extra", None)
        importlib.invalidate_caches()

    def run(script, value):
        main, *others = re.split(r"\n# (\S+\.py)\n", script.replace("§", value))
        files = {"job.py": f"{START}{main}{END}answer = f('a')\n", "value.txt": value}
        files |= {"value.json": f"[{value}]", **dict(zip(others[::2], others[1::2], strict=True))}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("SETTING", value)
        monkeypatch.setattr(sys, "argv", ["job.py", value])
        monkeypatch.setattr(sys, "path", list(path))
        forget()
        with decimal.localcontext():
            answer = runpy.run_path(os.path.abspath("job.py"), {"tv": tv}, "__main__")["answer"]
        return cells(tv, "out")["x"][0], answer

    def run_twice(script):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TableVaultWarning)
            first, second = run(script, "1"), run(script, "2")
        assert first[1] != second[1], "the change has no effect"
        return [each for each in caught if each.category is TableVaultWarning], first, second

    yield run_twice
    forget()
    random.setstate(state)
    if "mine" in csv.list_dialects():
        csv.unregister_dialect("mine")


@pytest.mark.parametrize("script", (TRACKED | READ_BY_THE_COPY).values(), ids=TRACKED | READ_BY_THE_COPY)
def test_the_cell_follows_the_change_with_no_warning(run_twice, script):
    warned, *runs = run_twice(script)
    assert [cell for cell, _ in runs] == [answer for _, answer in runs]
    assert [str(each.message) for each in warned] == []


@pytest.mark.parametrize(("script", "words"), NOT_COPIED.values(), ids=NOT_COPIED)
def test_what_the_copy_would_lack_is_refused_by_name_before_any_call(tv, run_twice, script, words):
    with pytest.raises(BuilderError, match=f"cannot copy.*{re.escape(words)}"):
        run_twice(script)
    assert tv.status()["table"].tolist() == ["docs"]


@pytest.mark.parametrize("script", REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_copied_stops_the_script(run_twice, script):
    with pytest.raises(BuilderError, match="cannot copy"):
        run_twice(script)
