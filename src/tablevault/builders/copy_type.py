"""The builder type that copies cells."""

from collections.abc import Callable
from typing import Any, ClassVar

from tablevault.builders.spec import BuilderSpec, Setup


class CopyBuilder(BuilderSpec):
    """Makes a column from a reference, with no function."""

    input_fields: ClassVar[tuple[str, ...]] = ("value",)

    value: str
    """A reference to the cell, such as <<meta.party[self.key]>>, or text with references in it."""

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        """For what cannot be copied in bulk, such as text or a selection."""
        return lambda value: value.to_dict("records") if hasattr(value, "columns") else value

    def uses_executor(self) -> bool:
        return False

    def is_free(self) -> bool:
        return True
