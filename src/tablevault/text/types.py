"""The types of columns in ordinary words."""

_KINDS = (
    (("int", "uint"), "whole number", "a whole number"),
    (("float", "double", "halffloat"), "number", "a number"),
    (("decimal",), "decimal", "a decimal number with no more digits than the others"),
    (("string",), "text", "text"),
    (("bool",), "true or false", "true or false"),
    (("date",), "date", "a date, such as 2020-05-06"),
    (("timestamp",), "date and time", "a date and time, such as 2020-05-06 14:30"),
    (("time",), "time", "a time, such as 14:30"),
    (("duration",), "duration", "a length of time"),
    (("binary",), "bytes", "bytes"),
    (("list",), "list", 'a list of items like the others, such as ["a", "b"] or [1, 2]'),
    (("struct",), "record", 'a record, such as {"name": "value"}'),
    (("vector",), "vector", "a list of numbers as long as the others"),
    (("artifact",), "file", "a file"),
    (("null",), "empty", "any value"),
    (("",), "mixed", 'a value in JSON, such as 3, "text" in double quotes, or [1, 2]'),
)


def type_label(type_name: str) -> str:
    """A short name, for a heading."""
    return next(label for starts, label, _ in _KINDS if type_name.startswith(starts))


def type_wanted(type_name: str) -> str:
    """What a cell of this type takes, to follow "it takes"."""
    return next(wanted for starts, _, wanted in _KINDS if type_name.startswith(starts))
