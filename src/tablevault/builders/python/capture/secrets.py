"""Keeps the values of secret environment variables out of captured code."""

import os
import re

from tablevault.errors import BuilderError

# By whole words, since MAX_TOKENS and TOKENIZERS_PARALLELISM are settings.
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD)(_|\d|$)")
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|LIMIT|COUNT)$")
_SHORTEST = 4
_SHORTEST_INSIDE_TEXT = 12


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper())) and not _POINTER_NAME.search(name.upper())


def refuse_secret(text: str, label: str) -> None:
    """Raises `BuilderError` if `text` is a secret's value, or contains one too long to be a coincidence."""
    for variable, value in sorted(os.environ.items()):
        found = value in text if len(value) >= _SHORTEST_INSIDE_TEXT else value == text
        if found and len(value) >= _SHORTEST and is_secret_name(variable):
            raise BuilderError(
                f"call() will not copy {label}: it holds the value of {variable}, and a vault stores no "
                f'secret. Read it inside the function instead: os.environ["{variable}"].'
            )
