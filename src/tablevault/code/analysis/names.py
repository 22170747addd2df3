"""Whether a module's code uses a name. Comments and text do not count."""

from tablevault.code.analysis.statements import read_module
from tablevault.errors import BuilderError


def uses_name(module: str, source: str, name: str) -> bool:
    """As a variable, an attribute of one, or an import. A module that does not parse uses nothing."""
    try:
        statements = read_module(module, source).statements
    except BuilderError:
        return False
    paths = [use.path for statement in statements for use in statement.uses]
    paths += [imported.path for statement in statements for imported in statement.imports]
    return any(name in path for path in paths)
