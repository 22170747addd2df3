"""The versions of the packages that a run used."""

import platform
from collections.abc import Sequence
from functools import cache
from importlib import metadata

from tablevault.engine.prepare import Step

DISTRIBUTION = "tablevault-engine"


def package_versions(steps: Sequence[Step]) -> dict[str, str]:
    """Of Python, TableVault, and what the builders' code imports. They are recorded, and count in no key."""
    imports = {name for step in steps if step.builder.code for name in step.builder.code.imports} - {
        "tablevault"
    }
    imports |= {type(step.builder.spec).__module__.partition(".")[0] for step in steps} - {"tablevault"}
    versions = [_version(name) for name in (DISTRIBUTION, *sorted(imports))]
    return {"python": platform.python_version(), **dict(filter(None, versions))}


@cache
def _version(name: str) -> tuple[str, str] | None:
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:  # looking through every package is slow, so it comes second
        return next(
            ((each, metadata.version(each)) for each in metadata.packages_distributions().get(name, ())), None
        )
