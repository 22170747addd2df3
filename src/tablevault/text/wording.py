"""Wording that messages share. It imports nothing, so that the command line starts quickly."""


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
