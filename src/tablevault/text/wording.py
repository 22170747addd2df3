"""Wording that messages share. It imports nothing, so that the command line starts quickly."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
