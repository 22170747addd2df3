import pytest
from hypothesis import given
from hypothesis import strategies as st

from tablevault import BuilderError
from tablevault.formats import yaml_file
from tablevault.writes.build.recipes import builder_text


def read(text):
    return yaml_file.parse("b", "b.yaml", text).fields


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("[yes, no, NO]", ["yes", "no", "NO"]),
        ("1e-3", 0.001),
        ("010", 10),
        ("1:30", "1:30"),
        ("2026-01-02", "2026-01-02"),
        ("1_000", "1_000"),
        ("'010'", "010"),
        ("~id~", "~id~"),
        ("<<docs.{a,b}[index::0:self.index]>>", "<<docs.{a,b}[index::0:self.index]>>"),
        ("“Hello”, she said", "“Hello”, she said"),
        ('"\\ud83d\\ude00"', "\U0001f600"),
    ],
)
def test_scalars_follow_yaml_1_2(written, value):
    assert repr(read(f"x: {written}")["x"]) == repr(value)


def test_aliases_and_merges_work():
    assert read("a: &a {x: 1, y: 2}\nb:\n  <<: *a\n  y: 3")["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", 'line 3: the key "a" is given twice, first on line 1'),
        ("a:\n\tb: 1", "line 2: .*tab"),
        ("a: 1\nb: ’IndexBuilder’", "line 2: .*typographic quotes"),
        ("a: [“x”, “y”]", "line 1: .*typographic quotes"),
        ("a:\n\u00a0\u00a0b: 1", "line 2: .*no-break space"),
        ("a:\u00a01\nb: 2", "line 2: .*no-break space"),
        ("```yaml\na: 1\n```", "line 1: .*code fence"),
        ("a: 'open\nb: 2", "line 2: .*starts on line 1"),
        ("a: Question: why", "line 1: .*in quotes"),
        ("a: {b: <<t.c[index]>>}", "line 1: .*reference in quotes"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: the tag"),
        ("a: 1\n---\nb: 2", "line 3: a second YAML document"),
        ("a: &a [*a]", "line 1: the alias"),
        ("a: 1\nb: \0", "line 2"),
        ('a: "\\UFFFFFFFF"', "line 1: this is not valid YAML"),
        ("%YAML 1.3\n---\na: 1", "not valid YAML"),
        ("", "it has no fields"),
        ("- a", "not a set of"),
        (BOMB, "over the limit of 100,000 values"),
        (DEEP_ALIASES, "nested more than 50 deep"),
        ("a: " + "[" * 5000, "nested more than 50 deep"),
        ("a: " + "x" * 1_000_001, "over the limit of 1,000,000 bytes"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_bad_yaml_names_the_file_the_line_and_the_cause(text, message):
    with pytest.raises(BuilderError, match=rf"^b\.yaml.*{message}"):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    data = "a: é\r\nb: |\r\n  one\r\n  two\r\n".encode(encoding)
    assert read(yaml_file.decode(data, "b.yaml")) == {"a": "é", "b": "one\ntwo\n"}


def test_a_file_in_another_encoding_is_refused_by_line():
    with pytest.raises(BuilderError, match="line 2: the file is not UTF-8"):
        yaml_file.decode("a: 1\nb: é".encode("cp1252"), "b.yaml")


@given(
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)
)
def test_written_builders_read_back_unchanged(value):
    assert repr(read(builder_text({"x": value}))) == repr({"x": value})
