import pandas as pd
import pytest
from support import module

WORK = """
def ask(prompt):
    return note(prompt).upper()

def screen(text):
    if "broken" in note(text):
        raise ValueError("unreadable")
    return "promise" in text

def size(text):
    if "broken" in text:
        raise ValueError("unreadable")
    return len(text)

def summary(items):
    return "+".join(note(items))
"""


@pytest.fixture
def ingest(tv, calls, unflushed):
    module(tv, WORK)

    def ingest(table, key="id", **columns):
        tv.ingest(table, pd.DataFrame(columns), primary_key=key)

    return ingest
