"""The artifacts that a builder's calls are given, and those that they make."""

import os
from typing import Any

from tablevault.builders.shape import Shape
from tablevault.errors import ArtifactError
from tablevault.store import disk
from tablevault.store.objects import Objects
from tablevault.values.plain import Artifact
from tablevault.values.tagged import is_utf8
from tablevault.values.text import shorten


class Files:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.given: dict[str, Artifact] = {}
        """By the path under which a call saw each."""

    def check(self, artifact: Artifact) -> str:
        """The path of an artifact that is about to be read. A damaged one would poison the call's record."""
        if artifact.path not in self.given and not disk.is_sound(artifact.path, artifact.checksum):
            message = f"the artifact {artifact.name} is missing or damaged; verify() lists the damage"
            raise ArtifactError(message)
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
                why = "it gave a file's path inside a list or dict, where it would soon lead nowhere."
                advice = "Give each file a cell of its own, as a generator can, or give only the file's name."
                raise ArtifactError(f"{why} {advice}")
            return value
        if artifact := self.given.get(value):
            if not self._objects.adopt(artifact.checksum, artifact.path, quick=True):
                message = f"the artifact {artifact.name} was changed; write to ~artifact_folder~ instead"
                raise ArtifactError(message)
            return Artifact(artifact.name, artifact.checksum)
        if declared:
            return self._copy_in(value, folder)
        if self._holds_path(value, folder):
            message = "it gave a path in ~artifact_folder~; give its column the dtype artifact_string"
            raise ArtifactError(message)
        return value

    def _holds_path(self, value: Any, folder: str) -> bool:
        if type(value) is str:
            return value in self.given or bool(folder and value.startswith((folder + os.sep, f"{folder}/")))
        items = value.values() if type(value) is dict else value if type(value) is list else ()
        return any(self._holds_path(item, folder) for item in items)

    def _copy_in(self, value: str, folder: str) -> Artifact:
        if not folder:
            message = f"{shorten(value)} is not an artifact: pass ~artifact_folder~, and write the file there"
            raise ArtifactError(message)
        if "\0" in value or not is_utf8(value):
            raise ArtifactError(f"{shorten(value)} is not a name that a file can have")
        path = os.path.normpath(os.path.join(folder, value))
        is_inside = path.startswith(folder + os.sep)
        is_plain = is_inside and os.path.dirname(path) == folder and not os.path.islink(path)
        if is_inside and not is_plain:
            is_inside = os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep)
        if not is_inside:
            message = f"the artifact {shorten(value)} lies outside ~artifact_folder~; copy the file there"
            raise ArtifactError(message)
        name = path[len(folder) + 1 :].replace(os.sep, "/")
        if not os.path.isfile(path):
            message = f'the artifact "{name}" is missing: no such file was written to ~artifact_folder~'
            raise ArtifactError(message)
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
