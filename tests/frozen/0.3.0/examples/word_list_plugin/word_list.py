"""A builder type that finds which of some words a text holds."""

import re
from collections.abc import Callable

from tablevault.plugins import BuilderSpec, Setup


class WordListBuilder(BuilderSpec):
    input_fields = ("text",)  # resolved for each row, and passed to the call
    text_fields = ("text",)

    text: str
    words: list[str]  # counts in the call key, as every other field does

    def make_call(self, setup: Setup) -> Callable[..., list[str]]:
        def find(text: str) -> list[str]:
            present = set(re.findall(r"\w+", text.lower()))
            return [word for word in self.words if word.lower() in present]

        return find

    def is_free(self) -> bool:
        return True
