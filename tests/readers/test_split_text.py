import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tablevault.builders.functions.documents import split_text
from tablevault.errors import ArgumentError


def test_nothing_gives_no_chunks():
    assert split_text(None) == split_text("") == split_text(" \n ") == []


@pytest.mark.parametrize(
    ("text", "size", "chunks"),
    [
        ("One. Two.\n\nThree. Four.", 18, ["One. Two.", "Three. Four."]),
        ("One. Two.\r\n\r\nThree. Four.", 19, ["One. Two.", "Three. Four."]),
        ("One two\nthree. Four five six.", 22, ["One two\nthree.", "Four five six."]),
        ("一二三。四五六。", 6, ["一二三。", "四五六。"]),
        ("alpha beta", 8, ["alpha", "beta"]),
        ("abcdefg", 3, ["abc", "def", "g"]),
    ],
)
def test_breaks_fall_at_the_largest_unit_that_fits(text, size, chunks):
    assert split_text(text, size) == chunks


@given(st.text("ab .\n\r。\ud800"), st.integers(1, 30))
def test_chunks_fit_and_lose_no_text(text, size):
    chunks = split_text(text, size)
    assert all(0 < len(chunk) <= size and chunk in text for chunk in chunks)
    assert "".join("".join(chunks).split()) == "".join(text.split())


@given(st.text("ab .\n"), st.integers(1, 20), st.integers(0, 20))
def test_overlap_counts_towards_the_size(text, room, overlap):
    assert all(0 < len(chunk) <= room + overlap for chunk in split_text(text, room + overlap, overlap))


def test_overlap_repeats_whole_words():
    assert split_text("One two three.\n\nFour five six.", 24, 10) == [
        "One two three.",
        "three.\n\nFour five six.",
    ]


def test_an_edit_changes_only_the_chunks_near_it():
    generator = random.Random(0)
    paragraphs = [
        " ".join(f"w{generator.randrange(999)}" for _ in range(generator.randrange(10, 50)))
        for _ in range(300)
    ]
    before = set(split_text("\n\n".join(paragraphs)))
    changed = []
    for position in range(0, 300, 5):
        edited = paragraphs.copy()
        edited[position] = "A new opening sentence. " * 8 + edited[position]
        changed.append(len(set(split_text("\n\n".join(edited))) - before))
    assert 45 < len(before) < 75
    assert max(changed) <= 5
    assert sum(changed) / len(changed) < 2.5


@pytest.mark.parametrize("arguments", [("a", 0), ("a", "9"), ("a", 5, 5), ("a", 5, -1), (7,)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ArgumentError, match="must be"):
        split_text(*arguments)
