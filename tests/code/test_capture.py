import asyncio
import importlib
import inspect
import sys
import textwrap

import pytest

from tablevault.builders.python.capture.function import capture
from tablevault.builders.python.fingerprint import fingerprint
from tablevault.builders.python.loader import ModuleLoader
from tablevault.errors import BuilderError

pytestmark = pytest.mark.filterwarnings("error::tablevault.TableVaultWarning")

OWN_MODULES = ("mine", "lib", "kit", "kit.part", "kit.other")


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the user's modules and imports `mine`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(source, **others):
        forget()
        for name, text in {"mine": source, **others}.items():
            path = tmp_path / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text), encoding="utf-8")
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield define
    forget()


def forget():
    for name in OWN_MODULES:
        sys.modules.pop(name, None)


def result(function, *arguments, **keywords):
    value = function(*arguments, **keywords)
    if inspect.iscoroutine(value):
        return asyncio.run(value)
    return list(value) if inspect.isgenerator(value) else value


def code_of(captured):
    """Without the last comment, which has the digest of the files that it was copied from."""
    return captured.source.partition("\n\n# Copied in part")[0]


def run(captured, *arguments, **keywords):
    """Runs the copy where the user's modules cannot be imported."""
    assert fingerprint({"copy_": captured.source}, "copy_", captured.name).modules == ("copy_",)
    loader = ModuleLoader({"copy_": captured.source})
    with pytest.MonkeyPatch.context() as patch:
        for name in OWN_MODULES:
            patch.setitem(sys.modules, name, None)
        try:
            return result(loader.function("copy_", captured.name), *arguments, **keywords)
        finally:
            loader.close()


LIB = """
N = 10
def max(x): return "own"
def g(x): return x + N, max(x)
"""
WRAPS = """
import functools
def times(n):
    def decorate(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs): return fn(*args, **kwargs) * n
        return wrapper
    return decorate
"""

CASES = {
    "recursion": "def g(x): return f(x - 1)\ndef f(x): return g(x) + 1 if x else 0",
    "async": "import asyncio\nasync def f(x):\n await asyncio.sleep(0)\n return x",
    "generator": "def f(x):\n yield from range(x)",
    "lambda": "N = 2\nf = lambda x: x * N",
    "lambdas on a line": "g, f, h = lambda x: 1, (lambda x: lambda x: 2)(0), lambda x: 4",
    "global read first": "def s():\n global N\n N = 4\ndef g(): return N\ndef f(x): return g and s(), g()",
    "lambda in a loop": "f = [lambda x, n=n: x + n for n in range(3)][1]",
    "lambda default": "def f(x, g=lambda y: y + 1): return g(x)",
    "closures": "def make(n):\n def g(x): return x + n\n return g\na, b = make(1), make(2)\n"
    "def f(x): return a(x), b(x), b.__name__",
    "nonlocal": "def m(n):\n def f(x):\n  nonlocal n\n  n += x\n  return n\n return f\nf = m(5)",
    "global": "def s():\n global N\n N = 4\ndef f(x):\n s()\n return N",
    "indented text": 'def make():\n def f(x):\n  return f"""a\n  {x}\nb""" + """\n c"""\n return f\n'
    "f = make()",
    "changed default": "N = 1\ndef f(x, n=N, *, m=N + 1): return n, m, N\nN = 7",
    "sentinel": "NONE = object()\ndef f(x, y=NONE): return y is NONE",
    "shared list": "A = B = []\ndef f(x):\n A.append(x)\n return len(B)",
    "table of functions": "def g(x): return len(T)\nT = {'g': g, 'n': abs}\ndef f(x): return T['g'](x)",
    "partial": "import functools\ndef g(x, y): return x, y\nf = functools.partial(g, y={'a': [1]})",
    "from": "from lib import g as h\nN = 1\ndef f(x): return h(x), N, max(x, 0)",
    "module": "import lib\ndef f(x):\n g = N = 0\n return lib.g(x), lib.N, g, N, f'{lib.N=}'",
    "import inside": "def f(x):\n import lib, json\n from lib import g, N as n\n return lib.g(x), g(n)",
    "package": "import kit.part\ndef f(x): return kit.part.h(x)",
    "submodule": "import xml.dom.minidom, os.path\nfrom os import path\n"
    "def f(x): return xml.dom.minidom.parseString('<a/>').toxml(), os.path.sep, path.sep",
    "installed names": "from os import environ\nfrom os.path import join\nfrom random import choice\n"
    "from re import I\nfrom math import pi\nupper, glue = str.upper, '-'.join\n"
    "def f(x): return len(environ) > 0, join('a', 'b'), choice([x]), I, pi, upper('a'), glue('ab')",
    "loggers": "import logging\nlog, root = logging.getLogger(__name__), logging.getLogger()\n"
    "tagged, say = logging.LoggerAdapter(log, {'a': 1}), log.debug\n"
    "def f(x): return log, root, tagged.extra, tagged.logger, say(x)",
    "computed in a class": """
        import collections, datetime, os, threading
        def double(n): return n * 2
        class K:
            match os.sep:
                case os.curdir | "/": n = -double(2)
                case _: n = 0
            width = f"{double(1):>{double(2)}}"
            found = [y := double(3), 1][0:1]
            date = datetime.date.fromordinal(double(9))
            total = 0
            for i in range(3):
                total += double(i)
            tally = collections.Counter(map(double, [1]))
        def f(x): return K.n, K.width, K.found, K.y, K.date, K.total, K.tally
    """,
    "module name": "def f(x): return __name__",
    "decorator": WRAPS + "@times(2)\n@times(3)\ndef f(x): return x",
    "decorator with a changed argument": WRAPS + "N = 2\n@times(N)\ndef f(x): return x\nN = 5",
    "wrapped by hand": WRAPS + "def g(x: int): return x\nf = times(4)(g)",
    "decorator without wraps": "def d(fn):\n return lambda x: fn(x) + 1\n@d\ndef f(x): return x",
    "registry": "R = []\ndef add(fn):\n R.append(fn)\n fn.tag = 'a'\n return fn\n@add\ndef g(): pass\n"
    "def f(x): return [fn.tag for fn in R]",
    "cache": "import functools\n@functools.cache\ndef f(x): return x and f(x - 1) + 1\nf(2)",
    "cache by hand": "import functools\ndef g(x): return x\nf = functools.lru_cache(3)(g)",
    "context manager": "from contextlib import contextmanager\n@contextmanager\ndef c(): yield 4\n"
    "def f(x):\n with c() as y: return y",
    "dispatch": "import functools\n@functools.singledispatch\ndef f(x): return x\nf(1)",
    "type alias": "from typing import Literal, Optional, TypeVar\nT = TypeVar('T')\n"
    "L = Optional[Literal['a']]\ndef f(x: T) -> list[L] | None: return str(L)",
    "type only for checkers": "from __future__ import annotations\ndef f(x: Absent) -> Absent: return x",
    "mixed annotations": "from __future__ import annotations\nimport lib\ndef f(x: Absent): return lib.g(x)",
    "classmethod": "class K:\n N = 2\n @classmethod\n def m(cls, x): return x * cls.N\nf = K.m",
    "static method": "class K:\n @staticmethod\n def m(x): return x\nf = K.m",
    "either of two classes": "if True:\n class K: n = 1\nelse:\n class K: n = 2\ndef f(x): return K.n",
    "classes": """
        import abc, enum, functools, re
        from dataclasses import asdict, dataclass, field
        from datetime import date
        from typing import Generic, NamedTuple, TypedDict, TypeVar
        T = TypeVar("T")
        size = 3
        class Color(enum.StrEnum):
            RED = enum.auto()
        class Base(abc.ABC, Generic[T]):
            size = size
            pattern = re.compile("a")
            @property
            def one(self): return self.__two()
            def __two(self): return 2
            @functools.cached_property
            def three(self): return 3
        @dataclass(frozen=True, slots=True)
        class Point:
            date: date
            tags: list["Color"] = field(default_factory=lambda: [Color.RED])
        class Pair(NamedTuple):
            a: int = 1
        class Row(TypedDict):
            a: int
        class Child(Base[int]):
            def __init__(self): super().__init__()
        BEST = Color.RED
        def f(x):
            return asdict(Point(date.min)), tuple(Pair()), Row(a=1), Child().one, Child.size, BEST
    """,
    "pydantic": """
        from typing import Annotated, Literal
        from pydantic import BaseModel, Field, field_validator
        def make():
            class Inner(BaseModel):
                kind: Literal["a", "b"] = Field("a", description="which")
            class Outer(BaseModel):
                '''An answer.'''
                n: Annotated[int, Field(gt=0)]
                inner: Inner = Inner()
                @field_validator("n")
                @classmethod
                def double(cls, n): return n * 2
            def f(x) -> Outer: return Outer(n=x).model_dump(), Outer.model_json_schema()
            return f
        f = make()
    """,
    "postponed classes": """
        from __future__ import annotations
        import dataclasses, typing, pydantic
        class Outer(pydantic.BaseModel):
            inner: Inner
        class Inner(pydantic.BaseModel):
            n: int
        @dataclasses.dataclass
        class Point:
            n: typing.ClassVar[int] = 0
            outer: Outer | None = None
        def f(x): return Outer(inner={"n": x}).model_dump(), len(dataclasses.fields(Point))
    """,
}
if sys.version_info >= (3, 12):
    CASES["type parameters"] = "class K[T]:\n x: T\ndef f[T](x: T) -> T: return K.__name__"


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_the_copy_does_what_the_function_does(define, source):
    part = "from lib import N\ndef h(x):\n from . import other\n return other.M + N"
    function = define(source, lib=LIB, kit__part=part, kit__other="M = 1").f
    captured = capture(function)
    assert capture(function) == captured
    assert run(captured, 3) == result(function, 3)


TYPED = {
    "annotations": "def f(x: Optional[int] = None) -> Union[int, str]: return x",
    "Optional": "A = Optional[int]\ndef f(x: A): return x",
    "bar": "A = int | None\ndef f(x: A): return x",
    "both": "A = Union[int, str]\nB = list[A]\nC = float | bytes\ndef f(x: B, y: C): return x",
    "model": "class M(pydantic.BaseModel): n: Optional[int] = None\nA = typing.Optional[M]\n"
    "B = Optional['M']\ndef f(x: A, y: B): return M(n=x)",
    "dataclass": "@dataclasses.dataclass\nclass P:\n n: Optional[int] = None\n m: 'P | None' = None\n"
    " def g(self, k: Optional[int]) -> 'P': return self\ndef f(x): return P(x)",
}


def test_annotated_code_has_the_fingerprints_of_0_2_on_every_python(define):
    start = "import dataclasses, pydantic, typing\nfrom typing import *\n"
    sources = {name: capture(define(start + text).f).source for name, text in TYPED.items()}
    assert {name: fingerprint({"m": text}, "m", "f").digest[:12] for name, text in sources.items()} == {
        "annotations": "366cb90acd82",
        "Optional": "b424419c46d7",
        "bar": "69becc054d9f",
        "both": "8b291b71806d",
        "model": "7c2d1ae2c17c",
        "dataclass": "3f8997a5aef9",
    }


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_may_name_what_is_defined_later_or_never(define):
    source = """
        import dataclasses, pydantic
        class Outer(pydantic.BaseModel):
            inner: Inner
        class Inner(pydantic.BaseModel):
            n: int
        @dataclasses.dataclass
        class Node:
            after: Node | None = None
        def f(x: Absent) -> Node: return Outer(inner={"n": x}).model_dump(), Node().after
    """
    assert run(capture(define(source).f), 3) == ({"inner": {"n": 3}}, None)


def test_the_copy_reads_like_a_module(define):
    source = '''
        import json, re, sys
        import lib
        from functools import lru_cache
        from tablevault.errors import suggest
        PROMPT = "Say it.\\n\\nBriefly."
        STOP = {"the", 'a'}
        UNUSED = open

        def unused(): pass

        @lru_cache(maxsize=None)
        def words(text: str) -> list[str]:
            return [w for w in re.split(r"\\W+", text) if w not in STOP]  # keep order

        def f(text):
            """Counts."""
            # Twice, on purpose.
            return json.dumps([PROMPT, lib.twice(words(text)), suggest])
            # The end.
    '''
    captured = capture(define(source, lib="def twice(x):\n    return x * 2").f)
    assert captured.name == "f"
    assert code_of(captured) == textwrap.dedent('''\
        import json
        import re
        from functools import lru_cache

        from tablevault.errors import suggest

        PROMPT = """Say it.

        Briefly."""
        STOP = {"a", "the"}


        def twice(x):
            return x * 2


        @lru_cache(maxsize=None)
        def words(text: str) -> list[str]:
            return [w for w in re.split(r"\\W+", text) if w not in STOP]  # keep order


        def f(text):
            """Counts."""
            # Twice, on purpose.
            return json.dumps([PROMPT, twice(words(text)), suggest])
            # The end.
    ''')


@pytest.mark.parametrize(
    "value",
    [
        "[None, True, -1, 2**64, -0.0, float('nan'), float('-inf'), 1 - 2j, ..., range(3)]",
        r"""['it\'s "x"', '\ud800', 'a\r\nb', 'a\nb"', 'a\n\\b', b'\0\'', 'é']""",
        "{'b': (1,), 'a': (), 3: {1: [set(), frozenset({1})]}, 'long': [list(range(50)), 'a\\nb']}",
        "[re.compile('a', re.I | re.S), re.compile(b'a'), Path('a/b'), Decimal('1.10')]",
        "[date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=UTC), time(1, fold=1), timedelta(1, 2)]",
        "datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=2), 'X'))",
    ],
)
def test_constants_are_taken_by_their_live_value(define, value):
    imports = "import re\nfrom datetime import *\nfrom decimal import Decimal\nfrom pathlib import Path\n"
    module = define(f"{imports}V = 0\ndef f(): return V\nV = {value}")
    assert repr(run(capture(module.f))) == repr(module.V)


def test_installed_functions_stay_imports_and_take_keywords():
    assert capture(textwrap.dedent).source == "from textwrap import dedent\n"
    assert run(capture(len), obj="abc") == 3
    assert run(capture(sorted), iterable="ab", reverse=True) == ["b", "a"]
    assert run(capture(str.upper), "a") == "A"
    assert run(capture(int), "7") == 7


def test_an_edit_to_another_module_is_seen(define):
    source = "import lib\ndef f(): return lib.g()"
    assert [run(capture(define(source, lib=f"def g(): return {n}").f)) for n in (1, 2)] == [1, 2]


def test_other_lines_of_the_file_do_not_change_the_text(define, tmp_path):
    source = "def f(x):\n    return x  # same\n"
    function = define(source).f
    before = capture(function)
    (tmp_path / "mine.py").write_text(f"import os\n\nOTHER = 1\n{source}")
    assert code_of(capture(function)) == code_of(before)


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return §",
        "def f(): return [x + §.0 for x in (1, 2)]",
        "def f(n=§): return n",
        "def g(): return §\ndef f(): return g()",
        "class K: n = §\ndef f(): return K.n",
        "class K:\n def m(self, n=§): return n\ndef f(): return K().m()",
        "import enum\nclass K(enum.Enum): A = §\ndef f(): return K.A.value",
        "import dataclasses as d\n@d.dataclass\nclass K: n: int = d.field(default_factory=lambda: §)\n"
        "def f(): return K().n",
        "import pydantic as p\nclass K(p.BaseModel): n: int = p.Field(description='§')\n"
        "def f(): return K.model_json_schema()",
        "import pydantic as p, typing as t\nclass K(p.BaseModel): n: t.Literal[§]\n"
        "def f(): return K.model_json_schema()",
        "from decimal import Decimal\nclass K: n = Decimal(§)\ndef f(): return K.n",
        "import functools\n@functools.lru_cache(§)\ndef g(): pass\ndef f(): return g.cache_parameters()",
        WRAPS + "@times(§)\ndef f(): return 1",
        WRAPS.replace("* n", "* §") + "@times(0)\ndef f(): return 1",
    ],
)
def test_a_file_edited_after_import_is_never_taken_for_the_live_code(define, tmp_path, source):
    function = define(source.replace("§", "1")).f
    assert run(capture(function)) == function()
    (tmp_path / "mine.py").write_text(source.replace("§", "2"))
    try:
        captured = capture(function)
    except BuilderError as error:
        assert "Run its definition again" in str(error)
    else:
        assert run(captured) == function()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import threading\nlock = threading.Lock()\ndef f(): return lock", '"lock", which "f" uses'),
        ("class K: pass\nALL = [K()]\ndef f(): return ALL", '"ALL".*holds a mine.K'),
        ("import io\ndef f(out=io.StringIO()): pass", 'default of "out"'),
        ("L = []\nL.append(L)\ndef f(): return L", '"L"'),
        ("def f(): return absent", '"absent", which has no value'),
        ("import lib\ndef f(): return getattr(lib, 'N')", 'your module "lib"'),
        ("import lib\ndef f(): lib.N = 1", 'your module "lib"'),
        ("N = 1\ndef f(): return globals()['N']", r"globals\(\) hides"),
        ("import importlib\ndef f(): return importlib.import_module('lib')", "import_module.. hides"),
        ("class K: n = 1\nK.n = 2\ndef f(): return K.n", '"K".*has changed'),
        ("class K:\n def m(self): pass\nf = K().m", "mine.K object"),
        ("class K:\n def m(self): return self.__x\nf = K.m", "private names"),
        ("exec('def f(): pass')", "kept no source.*create_code_module"),
        (
            "import functools\n@functools.singledispatch\ndef f(x): pass\nf.register(int, abs)",
            '"f".*has changed',
        ),
        ("f = 3", "takes a function, not int"),
    ],
)
def test_what_cannot_be_copied_is_refused_by_name(define, source, message):
    with pytest.raises(BuilderError, match=message):
        capture(define(source, lib=LIB).f)


@pytest.mark.parametrize(
    "source",
    [
        "K = os.environ['SHOP_API_KEY']\ndef f(): return K",
        "H = {'auth': 'Bearer ' + os.environ['SHOP_API_KEY']}\ndef f(): return H",
        "def f(key=os.environ['SHOP_API_KEY']): pass",
        "def f(): return 'made-up-key-123456'",
    ],
)
def test_a_secret_is_refused_and_not_shown(define, monkeypatch, source):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-key-123456")
    with pytest.raises(BuilderError, match=r"SHOP_API_KEY.*inside the function") as caught:
        capture(define(f"import os\n{source}").f)
    assert "made-up" not in str(caught.value)


def test_a_setting_is_not_taken_for_a_secret(define, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("MAX_TOKENS", "4096")
    assert run(capture(define("V = ['false', '4096']\ndef f(): return V").f)) == ["false", "4096"]


@pytest.mark.parametrize(
    "body",
    [
        "n = 1; words = 'a b'.split(); size = len(words) * N; text = f'{N}'; other = Other.n + 1",
        "pattern = re.compile('a', re.I); price = Decimal('1.5'); day = datetime.date(2020, 1, 2)",
        "path = Path('a').with_suffix('.b') / 'c'; joined = os.path.join('a', 'b'); level = logging.INFO",
        "log = logging.getLogger('a'); text = textwrap.dedent(' a').strip(); table = dict(a=os.getcwd)",
        "n: int = pydantic.Field(3, gt=0); m: list = dataclasses.field(default_factory=lambda: os.listdir())",
    ],
)
def test_a_class_that_its_text_settles_is_copied_as_written(define, body):
    imports = "import dataclasses, datetime, logging, os, pydantic, re, textwrap\n"
    imports += "from decimal import Decimal\nfrom pathlib import Path\n"
    source = f"{imports}N = 2\nclass Other: n = 1\nclass K:\n    {body}\ndef f(): return K"
    assert f"class K:\n    {body}\n" in capture(define(source).f).source


def test_a_computed_attribute_needs_its_file_no_more(define, tmp_path):
    (tmp_path / "prompt.txt").write_text("Say it.")
    source = """
        from pathlib import Path
        class K:
            prompt = Path(__file__).with_name("prompt.txt").read_text()  # edited often
        def f(): return K.prompt
    """
    captured = capture(define(source).f)
    (tmp_path / "prompt.txt").unlink()
    assert 'prompt = "Say it."  # edited often' in captured.source
    assert run(captured) == "Say it."


@pytest.mark.parametrize(
    "value",
    [
        "os.environ['SHOP_API_KEY']",
        "os.getenv('SHOP_API_KEY')[::-1]",
        "{'auth': f\"Bearer {os.environ['SHOP_API_KEY']}\"}",
        "os.getenv('UNSET_API_KEY')",
    ],
)
def test_a_class_goes_on_reading_its_secret_from_the_environment(define, monkeypatch, value):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-key-123456")
    module = define(f"import os\nclass K: value = {value}\ndef f(): return K.value")
    captured = capture(module.f)
    assert f"value = {value}" in captured.source
    assert run(captured) == module.f()


def test_a_secret_that_a_class_reads_from_a_file_is_not_stored(define, tmp_path):
    (file := tmp_path / "key.txt").write_text("made-up-key-123456")
    module = define(f"class K: api_key = open({str(file)!r}).read()\ndef f(): return K.api_key")
    assert "made-up" not in capture(module.f).source


def test_a_client_is_refused_with_both_ways_out(define):
    source = "class Shop: pass\nclient = Shop()\ndef ask(): return client\ndef label(): return ask()"
    with pytest.raises(BuilderError) as caught:
        capture(define(source).label)
    assert "\n    @functools.cache\n    def get_client(): return Shop(...)\n" in str(caught.value)
    assert '\n    call(label, client=resource(client, version="v1"))\n' in str(caught.value)
