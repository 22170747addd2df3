"""Find builder types: the built-in ones, and those that installed packages add."""

from importlib.metadata import EntryPoint, entry_points

from tablevault.builders.spec import BuilderSpec, FieldError
from tablevault.errors import suggest

GROUP = "tablevault.builders"

# Named as a plug-in names them, but here too: they must work from a source tree with no metadata.
_BUILT_IN = {
    "IndexBuilder": "tablevault.builders.function_types:IndexBuilder",
    "ColumnBuilder": "tablevault.builders.function_types:ColumnBuilder",
    "SQLBuilder": "tablevault.builders.query_type:SQLBuilder",
    "CopyBuilder": "tablevault.builders.copy_type:CopyBuilder",
    "LLMBuilder": "tablevault.models.chat:LLMBuilder",
    "EmbeddingBuilder": "tablevault.models.embedding:EmbeddingBuilder",
}


def type_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=GROUP).names)]))


def builder_type(name: object) -> type[BuilderSpec]:
    if isinstance(name, str) and name in _BUILT_IN:
        found = [EntryPoint(name, _BUILT_IN[name], GROUP)]
    else:
        found = list(entry_points(group=GROUP, name=str(name)))
    if not found:
        raise FieldError(f'there is no builder type "{name}".{suggest(name, type_names())}', "builder_type")
    try:
        kind = found[0].load()
    except Exception as error:
        raise FieldError(
            f'the builder type "{name}" ({found[0].value}) failed to load: {error!r}', "builder_type"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, BuilderSpec)):
        raise FieldError(f'the builder type "{name}" ({found[0].value}) is not a BuilderSpec', "builder_type")
    return kind
