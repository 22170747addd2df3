"""The parts of Arrow that take as long to load as the rest of it, and that `status` does not need."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["pc", "pq"]


class _OnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(import_module(self.__name__), name))
        return found


if TYPE_CHECKING:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
else:
    pc, pq = _OnFirstUse("pyarrow.compute"), _OnFirstUse("pyarrow.parquet")
