"""Read the builder files and the modules in a folder."""

from pathlib import Path

from tablevault.errors import BuilderError
from tablevault.formats import yaml_file
from tablevault.store import disk, tables


def builder_label(table: str, name: str) -> str:
    return f"{table}/builders/{name}.yaml"


def read_builders(folder: Path, table: str) -> dict[str, str]:
    """The builder files in a folder, by name."""
    texts = {}
    for file, data in disk.read_texts(folder, *tables.BUILDER_SUFFIXES).items():
        if (name := Path(file).stem) in texts:
            raise BuilderError(f"{table}/builders has both {name}.yaml and {name}.yml; keep one")
        texts[name] = yaml_file.decode(data, builder_label(table, name))
    return texts


def read_modules(folder: Path) -> dict[str, str]:
    """The modules in a folder, by name. One that is not UTF-8 matters only to what imports it."""
    texts = {}
    for file, data in disk.read_texts(folder, ".py").items():
        try:
            texts[Path(file).stem] = yaml_file.decode(data, f"code/{file}")
        except BuilderError:
            texts[Path(file).stem] = "raise UnicodeError('the file is not UTF-8 text; save it as UTF-8')\n("
    return texts
