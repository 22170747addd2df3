"""The bases of classes that are mostly fields. They are quicker to define and to make than dataclasses."""

from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True, kw_only=True):
    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))  # type: ignore[no-any-return]


class Mutable(msgspec.Struct):
    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)
