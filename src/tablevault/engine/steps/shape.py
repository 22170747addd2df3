"""Match a call's result to a builder's columns, types and artifacts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tablevault.errors import ArtifactError, suggest
from tablevault.store import disk
from tablevault.store.objects import Objects
from tablevault.values.column import Column
from tablevault.values.dtypes import parse_dtype
from tablevault.values.plain import Artifact, Failure, UnstorableError
from tablevault.values.tagged import is_utf8
from tablevault.values.text import shorten
from tablevault.values.wording import counted


def match_names(wanted: Sequence[str], given: Sequence[Any]) -> list[Any]:
    """Which of the given names fills each column: by name, else by position when the counts agree."""
    if all(name in given for name in wanted):
        return list(wanted)
    misplaced = any(name in given and name != other for name, other in zip(wanted, given, strict=False))
    if len(given) == len(wanted) and not misplaced:
        return list(given)
    missing = next(name for name in wanted if name not in given)
    raise UnstorableError(f'its result has no "{missing}".{suggest(missing, map(str, given))}')


class Shape:
    """The columns of one builder."""

    def __init__(self, columns: Sequence[str], dtypes: Mapping[str, str]) -> None:
        self.columns = list(columns)
        self.dtypes = [parse_dtype(dtypes.get(name, "object")) for name in columns]
        self.can_misfit = len(columns) > 1 or bool(dtypes)

    def slots(self, result: Any) -> list[Any] | None:
        """The key or position in `result` of each column's value; None if it is the one value itself."""
        if len(self.columns) == 1:
            return self.columns if type(result) is dict and self.columns[0] in result else None
        if type(result) is dict:
            return match_names(self.columns, list(result))
        count = len(result) if type(result) is list or getattr(result, "ndim", 0) == 1 else 1
        if count != len(self.columns):
            raise UnstorableError(
                f"it gave {counted(count, 'value')} for the {len(self.columns)} columns "
                f"{', '.join(self.columns)}: {shorten(result)}"
            )
        return list(range(count))

    def split(self, result: Any) -> list[Any]:
        """One value for each column, in its dtype. Raises `UnstorableError`."""
        if getattr(result, "ndim", 0) == 1 and len(self.columns) > 1:
            result = result.tolist()
        slots = self.slots(result)
        values = [result] if slots is None else [result[slot] for slot in slots]
        for name, dtype, value in zip(self.columns, self.dtypes, values, strict=True):
            if dtype.is_artifact and value is not None and type(value) is not Artifact:
                raise UnstorableError(f'column "{name}" holds artifacts, but {shorten(value)} is not one')
        return [dtype.fit(value) for dtype, value in zip(self.dtypes, values, strict=True)]

    def columns_of(
        self, results: list[Any], failed: Mapping[int, Failure], absent: set[int]
    ) -> dict[str, Column]:
        """The columns for every row's result. The rows in `absent` have none."""
        if self.can_misfit:
            blank = [None] * len(self.columns)
            rows = [blank if row in absent else self.split(result) for row, result in enumerate(results)]
            cells = [[row[number] for row in rows] for number in range(len(self.columns))]
        else:
            name = self.columns[0]
            cells = [[each[name] if type(each) is dict and name in each else each for each in results]]
        return {
            name: replace(dtype.column(values), failed=failed)
            for name, dtype, values in zip(self.columns, self.dtypes, cells, strict=True)
        }


class Files:
    """The artifacts that a builder's calls are given, and those that they make."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.given: dict[str, Artifact] = {}
        """By the path under which a call saw each."""

    def check(self, artifact: Artifact) -> str:
        """The path of an artifact that is about to be read. A damaged one would poison the call's record."""
        if artifact.path not in self.given and not disk.is_sound(artifact.path, artifact.checksum):
            raise ArtifactError(
                f"the artifact {artifact.name} is missing or damaged; verify() lists the damage"
            )
        self.given[artifact.path] = artifact
        return artifact.path

    def take(self, value: Any, folder: str, *, declared: bool) -> Any:
        """`value`, or the artifact that it points to.

        The path of an artifact that the call was given stays one even where no dtype says so: as text,
        it would break when the vault moves.
        """
        if value is None or type(value) is Artifact:
            return value
        if type(value) is not str:
            if declared:
                raise ArtifactError(f"an artifact cell holds a file's name, not {shorten(value)}")
            if self._holds_path(value, folder):
                raise ArtifactError(
                    "it gave a file's path inside a list or dict, where it would soon lead nowhere. Give "
                    "each file a cell of its own, as a generator can, or give only the file's name."
                )
            return value
        if artifact := self.given.get(value):
            if not self._objects.adopt(artifact.checksum, artifact.path, quick=True):
                raise ArtifactError(
                    f"the artifact {artifact.name} was changed; write to ~artifact_folder~ instead"
                )
            return Artifact(artifact.name, artifact.checksum)
        if declared:
            return self._copy_in(value, folder)
        if self._holds_path(value, folder):
            raise ArtifactError(
                "it gave a path in ~artifact_folder~; give its column the dtype artifact_string"
            )
        return value

    def _holds_path(self, value: Any, folder: str) -> bool:
        if type(value) is str:
            return value in self.given or bool(folder and value.startswith(folder + os.sep))
        items = value.values() if type(value) is dict else value if type(value) is list else ()
        return any(self._holds_path(item, folder) for item in items)

    def _copy_in(self, value: str, folder: str) -> Artifact:
        if not folder:
            raise ArtifactError(
                f"{shorten(value)} is not an artifact: pass ~artifact_folder~, and write the file there"
            )
        if "\0" in value or not is_utf8(value):
            raise ArtifactError(f"{shorten(value)} is not a name that a file can have")
        path = os.path.normpath(os.path.join(folder, value))
        is_inside = path.startswith(folder + os.sep)
        is_plain = is_inside and os.path.dirname(path) == folder and not os.path.islink(path)
        if not is_inside or not (
            is_plain or os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep)
        ):
            raise ArtifactError(
                f"the artifact {shorten(value)} lies outside ~artifact_folder~; copy the file there"
            )
        name = path[len(folder) + 1 :].replace(os.sep, "/")
        if not os.path.isfile(path):
            raise ArtifactError(
                f'the artifact "{name}" is missing: no such file was written to ~artifact_folder~'
            )
        return Artifact(name, self._objects.put_file(path))

    def take_all(self, result: Any, shape: Shape, folder: str) -> tuple[Any, list[str]]:
        """A row's result with its artifacts stored, and their checksums."""
        slots = shape.slots(result)
        holder = [result] if slots is None else result
        checksums = []
        for slot, dtype in zip(slots or [0], shape.dtypes, strict=True):
            holder[slot] = value = self.take(holder[slot], folder, declared=dtype.is_artifact)
            if type(value) is Artifact:
                checksums.append(value.checksum)
        return holder[0] if slots is None else holder, checksums
