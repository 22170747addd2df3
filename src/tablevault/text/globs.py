"""Match the paths of files against patterns such as `*.pdf`."""

import re
from collections.abc import Iterable
from fnmatch import translate


def any_glob(globs: Iterable[str]) -> re.Pattern[str]:
    """Its `fullmatch` tells whether a relative path matches one of the patterns, in any case."""
    return re.compile("|".join(map(_pattern, globs)), re.I)


def _pattern(glob: str) -> str:
    """`*` stays within a folder and `**` crosses them. With no `/`, a name matches at any depth."""
    parts = glob.removeprefix("./").split("/") if "/" in glob else ["**", glob]
    parts = [*parts, "*"] if parts[-1] == "**" else parts
    pattern = ""
    for number, part in enumerate(parts, 1):
        if part == "**":
            pattern += "(?:[^/]+/)*"
        else:
            pieces = (re.sub(r"\\[Zz]$", "", translate(piece)) for piece in part.split("*"))
            pattern += "[^/]*".join(pieces) + ("/" if number < len(parts) else "")
    return f"(?:{pattern})"
