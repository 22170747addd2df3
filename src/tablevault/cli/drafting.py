"""Commands that create, execute, write and delete, one step at a time."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tablevault.cli.options import (
    Commands,
    Description,
    Dtypes,
    Execution,
    Json,
    PrimaryKey,
    ProcessId,
    ReadFlags,
    Table,
    Vault,
    Version,
    WrittenVersion,
    Yes,
    confirm,
    or_unnamed,
    parse_dtypes,
    read_input,
)
from tablevault.cli.output import say_done, say_executed
from tablevault.values.wording import counted

Name = Annotated[str, Argument(metavar="NAME", help="The name, without a suffix.")]
AnyName = Annotated[str | None, Argument(metavar="[NAME]", help="Default: the source file's name.")]
SourceOption = Annotated[
    str | None, Option(metavar="PATH", help="A file, a folder of them, or - for stdin. Default: a template.")
]


def create_table(
    tv: Vault,
    table: Table,
    description: Description = "",
    single_active: Annotated[
        bool, Option("--single-active", help="Only its newest instance can be referenced.")
    ] = False,
    has_side_effects: Annotated[
        bool, Option("--has-side-effects", help="Its builders have effects outside the vault.")
    ] = False,
    exist_ok: Annotated[bool, Option("--exist-ok", help="It is no error if the table exists.")] = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Create an empty table."""
    done = tv.create_table(
        table,
        description=description,
        single_active=single_active,
        has_side_effects=has_side_effects,
        exist_ok=exist_ok,
        process_id=process_id,
    )
    say_done(tv, done, f"The table {table} is ready", as_json)


def create_instance(
    tv: Vault,
    table: Table,
    version: Version = "base",
    external: Annotated[bool, Option("--external", help="Open the draft for write-instance.")] = False,
    copy: Annotated[bool, Option("--copy", help="Start from the latest instance's builders.")] = False,
    origin_id: Annotated[
        str | None, Option(metavar="ID", help="Start from this instance's builders.")
    ] = None,
    origin_table: Annotated[str | None, Option(metavar="TABLE", help="Where those builders are.")] = None,
    description: Description = "",
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Open a draft. One that it replaces is archived."""
    done = tv.create_instance(
        table,
        version,
        external=external,
        copy=copy,
        origin_id=origin_id,
        origin_table=origin_table,
        description=description,
        process_id=process_id,
    )
    say_done(tv, done, f"Opened a draft of {table} ({version})", as_json)


def _content(source: str | None) -> dict[str, Any]:
    return {"text": read_input(source)} if source == "-" else {"source": source}


def create_builder_file(
    tv: Vault,
    table: Table,
    name: AnyName = None,
    source: SourceOption = None,
    version: Version = "base",
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Create or replace builders of a draft."""
    done = tv.create_builder_file(table, name, version, process_id=process_id, **_content(source))
    names = ", ".join(tv.get_builders(table, version=version))
    say_done(tv, done, f"The draft of {table} ({version}) has the builders {names}", as_json)


def create_code_module(
    tv: Vault,
    name: AnyName = None,
    source: SourceOption = None,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Create or replace modules."""
    done = tv.create_code_module(name, process_id=process_id, **_content(source))
    say_done(tv, done, f"Saved {name or source} in {tv.path / 'code'}", as_json)


def execute_instance(
    tv: Vault,
    execution: Execution,
    table: Table,
    version: WrittenVersion = None,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Run a draft, or else the latest builders, and commit an instance."""
    done = tv.execute_instance(table, or_unnamed(version), process_id=process_id, **execution.given())
    say_executed(tv, done, as_json)


def write_instance(
    tv: Vault,
    read_flags: ReadFlags,
    table: Table,
    file: Annotated[str, Argument(metavar="FILE", help="A table file.")],
    primary_key: PrimaryKey = None,
    dtypes: Dtypes = None,
    dependencies: Annotated[
        list[str] | None, Option(metavar="TABLE", help="A table to record as its source. Repeatable.")
    ] = None,
    version: Version = "base",
    description: Description = "",
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Commit a file's rows, consuming an --external draft.

    Over a computed instance, changed cells become corrections.
    """
    import pandas as pd

    from tablevault.builders.functions.table_generation import create_data_table_from_file
    from tablevault.values.convert import to_column, to_series

    cells = create_data_table_from_file(str(Path(file).expanduser()), read_flags.given())
    done = tv.write_instance(
        pd.DataFrame({name: to_series(to_column(column)) for name, column in cells.items()}),
        table,
        version,
        description=description,
        primary_key=primary_key or None,
        dtypes=parse_dtypes(dtypes),
        dependencies=dependencies or None,
        process_id=process_id,
    )
    say_done(tv, done, f"Wrote {tv.get_process(done).instance_id} of {table}", as_json)


def rename_table(
    tv: Vault,
    table: Table,
    new_name: Annotated[str, Argument(metavar="NEW_NAME", help="Its new name.")],
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Rename a table. The old name stays an alias."""
    done = tv.rename_table(table, new_name, process_id=process_id)
    say_done(tv, done, f"Renamed {table} to {new_name}", as_json)


def delete_table(
    tv: Vault, table: Table, yes: Yes = False, process_id: ProcessId = None, as_json: Json = False
) -> None:
    """Delete a table's data, artifacts and recorded results."""
    if not yes:
        name = tv.get_descriptions(table)["name"]
        held = counted(len(tv.get_table_instances(table)), "instance")
        confirm(f'Delete the table "{name}", with {held} and its recorded results, for good?')
    say_done(tv, tv.delete_table(table, process_id=process_id), f"Deleted the table {table}", as_json)


def delete_instance(
    tv: Vault,
    table: Table,
    instance_id: Annotated[str, Argument(metavar="ID", help="The instance.")],
    yes: Yes = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Delete an instance's data and artifacts."""
    if not yes:
        rows = counted(tv.get_descriptions(table, instance_id)["rows"], "row")
        confirm(f'Delete the instance {instance_id} of "{table}", with {rows}, for good?')
    done = tv.delete_instance(table, instance_id, process_id=process_id)
    say_done(tv, done, f"Deleted the instance {instance_id} of {table}", as_json)


def delete_builder_file(
    tv: Vault,
    table: Table,
    name: Name,
    version: Version = "base",
    yes: Yes = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Move one of a draft's builders to the archive."""
    if not yes:
        confirm(f'Delete the builder "{name}" from the draft of "{table}"?')
    done = tv.delete_builder_file(table, name, version, process_id=process_id)
    say_done(tv, done, f"Moved the builder {name} to the archive", as_json)


def delete_code_module(
    tv: Vault, name: Name, yes: Yes = False, process_id: ProcessId = None, as_json: Json = False
) -> None:
    """Move a module to the archive."""
    if not yes:
        confirm(f'Delete the module "{name}"?')
    done = tv.delete_code_module(name, process_id=process_id)
    say_done(tv, done, f"Moved the module {name} to the archive", as_json)


COMMANDS: Commands = [
    create_table,
    create_instance,
    create_builder_file,
    create_code_module,
    execute_instance,
    write_instance,
    rename_table,
    delete_table,
    delete_instance,
    delete_builder_file,
    delete_code_module,
]
