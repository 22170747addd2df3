import inspect
import json
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from tablevault.builders.python.loader import ModuleLoader
from tablevault.errors import BuilderError


@pytest.fixture
def load():
    loaders = []

    def load(source, **others):
        loaders.append(ModuleLoader({"m": source, **others}))
        return loaders[-1].function("m", "f")

    yield load
    for loader in loaders:
        loader.close()


@pytest.mark.parametrize(
    "source",
    [
        "import a\ndef f(): return a.N",
        "from a import *\ndef f(): return N",
        "def f():\n from a import N\n return N",
        "import importlib.util\ndef f(): return importlib.util and importlib.import_module('a').N",
        "from importlib import import_module, util\ndef f(): return import_module('a').N",
        "def f(): return __import__('a').N",
        "N = __import__('a', globals(), locals(), []).N\ndef f(): return N",
        "def f(): return eval('__import__(\"a\").N')",
        "\ufeffimport a\r\ndef f(): return a.N",
    ],
)
def test_modules_import_each_other(load, source):
    assert load(source, a="N = 7")() == 7


def test_modules_may_form_a_cycle(load):
    assert load("import a\nN = 7\ndef f(): return a.g()", a="import m\ndef g(): return m.N")() == 7


def test_two_loaders_run_at_once(load):
    source = "def f(barrier):\n barrier.wait()\n import a\n return a.N"
    functions = [load(source, a=f"N = {n}") for n in range(8)]
    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda function: function(barrier), functions)) == list(range(8))


def test_threads_share_one_finished_module(load):
    function = load("def f(_):\n import a\n return a.TOKEN", a="sum(range(10**6))\nTOKEN = object()")
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(function, range(8)))) == 1


def test_a_vault_module_shadows_an_installed_one_only_for_vault_code(load):
    source = "import json, time\ndef f(): return json.N, time.strptime('2020', '%Y').tm_year"
    assert load(source, json="N = 7", _strptime="")() == (7, 2020)
    assert sys.modules["json"] is json


def test_nothing_is_left_after_close():
    path = list(sys.path)
    loader = ModuleLoader({"m": "import a\ndef f():\n import late", "a": "", "late": "", "bad": "1 / 0"})
    function = loader.function("m", "f")
    with pytest.raises(BuilderError):
        loader.function("bad", "f")
    loader.close()
    loader.close()
    with pytest.raises(ImportError, match="has ended"):
        function()
    with pytest.raises(BuilderError, match="closed"):
        loader.function("m", "f")
    package = function.__module__.partition(".")[0]
    assert [name for name in sys.modules if name.startswith(package)] == []
    assert sys.path == path


def test_classes_that_look_up_their_module_work(load):
    function = load("""
from __future__ import annotations
import dataclasses, enum, pickle, typing, pydantic
class Color(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    color: Color
    count: typing.ClassVar[int] = 0
class Outer(pydantic.BaseModel):
    inner: Inner
class Inner(pydantic.BaseModel):
    color: Color
def f():
    assert typing.get_type_hints(Point)["color"] is Color
    return pickle.loads(pickle.dumps([Point(Color.RED), Outer(inner={"color": 1})]))
""")
    point, outer = function()
    assert point.color is outer.inner.color
    assert pickle.loads(pickle.dumps(function)) is function


def test_each_traceback_shows_its_own_lines_even_after_close(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "m.py").write_text("edited\nedited\nedited\n")
    monkeypatch.chdir(tmp_path)
    loaders = [ModuleLoader({"m": f"#\x0c\ndef f():\n    raise ValueError({n})\n"}) for n in range(2)]
    functions = [loader.function("m", "f") for loader in loaders]
    for n, (loader, function) in enumerate(zip(loaders, functions, strict=True)):
        assert f"ValueError({n})" in inspect.getsource(function)
        with pytest.raises(ValueError) as caught:
            function()
        loader.close()
        text = "".join(traceback.format_exception(caught.value))
        assert f'File "code/m.py", line 3, in f\n    raise ValueError({n})' in text


@pytest.mark.parametrize(
    ("other", "message", "cause"),
    [
        ("\n1 / 0", "code/a.py, line 2: .*ZeroDivisionError", ZeroDivisionError),
        ("import json\n\njson.loads('')", "code/a.py, line 3: .*JSONDecodeError", ValueError),
        ("import sys\nsys.exit(3)", "code/a.py, line 2: .*SystemExit: 3", SystemExit),
        ("\nreturn", "code/a.py, line 2: 'return' outside function", SyntaxError),
        ("from m import absent", "code/a.py, line 1: .*'absent' from .*'m'", ImportError),
        ("import m.part", "code/a.py, line 1: .*not a package", ImportError),
        ("from . import m", "code/a.py, line 1: .*plain name", ImportError),
    ],
)
def test_a_failed_import_names_file_and_line(load, other, message, cause):
    with pytest.raises(BuilderError, match=f"^{message}") as caught:
        load("import a", a=other)
    assert isinstance(caught.value.__cause__, cause)


def test_ctrl_c_during_an_import_passes_through(load):
    with pytest.raises(KeyboardInterrupt):
        load("raise KeyboardInterrupt")


def test_missing_names_are_reported(load):
    with pytest.raises(BuilderError, match='Did you mean "ff"'):
        load("def ff(): pass")
    with pytest.raises(BuilderError, match="is int, not a function"):
        load("f = 1")
    with pytest.raises(BuilderError, match='Did you mean "helpers"'):
        ModuleLoader({"helpers": ""}).function("helper", "f")
