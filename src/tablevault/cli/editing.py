"""Commands that change a table one step at a time: its drafts, instances, corrections and versions."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from tablevault.cli import parameters
from tablevault.cli.command import Section, Vault
from tablevault.cli.output import Output, ask_to_confirm
from tablevault.errors import ArgumentError, DoubtfulValueError, counted

DRAFTS = Section("Tables and drafts")
CORRECTIONS = Section("Corrections")


@DRAFTS.command("table_name description single_active has_side_effects exist_ok process_id as_json")
def create_table(tv: Vault, table_name: str, out: Output, **given: Any) -> None:
    """Create an empty table."""
    out.done(tv.create_table(table_name, **given), f"The table {table_name} is ready")


@DRAFTS.command("table_name version external copy origin_id origin_table description process_id as_json")
def create_instance(tv: Vault, table_name: str, version: str | None, out: Output, **given: Any) -> None:
    """Open a draft. One that it replaces is archived."""
    done = tv.create_instance(table_name, version, **given)
    out.done(done, f"Opened a draft of {table_name} ({tv.get_process(done).version})")


def _content(source: str | None) -> dict[str, Any]:
    return {"text": parameters.read_input(source)} if source == "-" else {"source": source}


@DRAFTS.command("table_name name.optional source.file version process_id as_json")
def create_builder_file(
    tv: Vault, table_name: str, name: str | None, version: str | None, out: Output, **given: Any
) -> None:
    """Create or replace builders of a draft."""
    content = _content(given.pop("source", None))
    done = tv.create_builder_file(table_name, name, version, **given, **content)
    names = ", ".join(tv.get_builders(table_name, version=version))
    out.done(done, f"The draft of {table_name} ({tv.get_process(done).version}) has the builders {names}")


@DRAFTS.command("name.optional source.file process_id as_json")
def create_code_module(tv: Vault, name: str | None, source: str | None, out: Output, **given: Any) -> None:
    """Create or replace modules."""
    done = tv.create_code_module(name, **given, **_content(source))
    out.done(done, f"Saved {name or source} in {tv.path / 'code'}")


@DRAFTS.command(f"table_name version process_id as_json {parameters.EXECUTION_OPTIONS}")
def execute_instance(tv: Vault, out: Output, **given: Any) -> None:
    """Run a draft, or else the latest builders, and commit an instance."""
    out.executed(tv.execute_instance(**given))


@DRAFTS.command(
    "table_name file primary_key dtypes dependencies skip_checks version description process_id as_json "
    + parameters.READ_OPTIONS
)
def write_instance(tv: Vault, table_name: str, file: str, out: Output, **given: Any) -> None:
    """Commit a file's rows, consuming an --external draft.

    Over a computed instance, changed cells become corrections.
    """
    import pandas as pd

    from tablevault.builders.functions.table_generation import create_data_table_from_file
    from tablevault.values.convert import to_column, to_series

    cells = create_data_table_from_file(str(Path(file).expanduser()), parameters.pop_read_options(given))
    frame = pd.DataFrame({name: to_series(to_column(column)) for name, column in cells.items()})
    done = tv.write_instance(frame, table_name, **given)
    out.done(done, f"Wrote {tv.get_process(done).instance_id} of {table_name}")


@DRAFTS.command("table_name new_table_name process_id as_json")
def rename_table(tv: Vault, table_name: str, new_table_name: str, out: Output, **given: Any) -> None:
    """Rename a table. The old name stays an alias."""
    done = tv.rename_table(table_name, new_table_name, **given)
    out.done(done, f"Renamed {table_name} to {new_table_name}")


@DRAFTS.command("table_name yes process_id as_json")
def delete_table(tv: Vault, table_name: str, yes: bool, out: Output, **given: Any) -> None:
    """Delete a table's data, artifacts and recorded results."""
    if not yes:
        name = tv.get_descriptions(table_name)["name"]
        held = counted(len(tv.get_table_instances(table_name)), "instance")
        ask_to_confirm(f'Delete the table "{name}", with {held} and its recorded results, for good?')
    out.done(tv.delete_table(table_name, **given), f"Deleted the table {table_name}")


@DRAFTS.command("table_name instance_id.required yes process_id as_json")
def delete_instance(
    tv: Vault, table_name: str, instance_id: str, yes: bool, out: Output, **given: Any
) -> None:
    """Delete an instance's data and artifacts."""
    if not yes:
        rows = counted(tv.get_descriptions(table_name, instance_id)["rows"], "row")
        ask_to_confirm(f'Delete the instance {instance_id} of "{table_name}", with {rows}, for good?')
    done = tv.delete_instance(table_name, instance_id, **given)
    out.done(done, f"Deleted the instance {instance_id} of {table_name}")


@DRAFTS.command("table_name name version yes process_id as_json")
def delete_builder_file(tv: Vault, table_name: str, name: str, yes: bool, out: Output, **given: Any) -> None:
    """Move one of a draft's builders to the archive."""
    if not yes:
        ask_to_confirm(f'Delete the builder "{name}" from the draft of "{table_name}"?')
    done = tv.delete_builder_file(table_name, name, **given)
    out.done(done, f"Moved the builder {name} to the archive")


@DRAFTS.command("name yes process_id as_json")
def delete_code_module(tv: Vault, name: str, yes: bool, out: Output, **given: Any) -> None:
    """Move a module to the archive."""
    if not yes:
        ask_to_confirm(f'Delete the module "{name}"?')
    done = tv.delete_code_module(name, **given)
    out.done(done, f"Moved the module {name} to the archive")


@CORRECTIONS.command(
    "table_name key column value reason.correct json_key json_value yes version.read process_id as_json"
)
def correct(
    tv: Vault, key: str, json_key: bool, json_value: bool, yes: bool, out: Output, **given: Any
) -> None:
    """Set one cell, in a way that survives new prompts and code.

    Put -- before the arguments if one starts with a minus sign.
    """
    if json_value:
        given["value"] = parameters.parse_json("VALUE", given["value"])
    process_id = given.pop("process_id", None)
    correcting = partial(tv.correct, key=parameters.parse_key(key, json_key), **given)
    try:
        # A script has nobody to ask, so only a misspelt choice stops it.
        done = correcting(strict=False if yes else sys.stdin.isatty() or None, process_id=process_id)
    except DoubtfulValueError as doubt:
        ask_to_confirm(f"{doubt} Set it anyway?")
        done = correcting(strict=False)
    out.done(done, f"Corrected {given['column']} of {key} in {given['table_name']}")


@CORRECTIONS.command("table_name column keys reason.confirm json_key version.read process_id as_json")
def confirm(tv: Vault, keys: list[str], json_key: bool, out: Output, **given: Any) -> None:
    """Record that cells are right as they are."""
    done = tv.confirm(keys=[parameters.parse_key(key, json_key) for key in keys], **given)
    out.done(done, f"Checked {given['column']} in {given['table_name']}")


@CORRECTIONS.command("table_name key column json_key process_id as_json")
def withdraw_correction(tv: Vault, key: str, column: str, json_key: bool, out: Output, **given: Any) -> None:
    """End a correction, and bring the computed value back."""
    done = tv.withdraw_correction(key=parameters.parse_key(key, json_key), column=column, **given)
    out.done(done, f"Withdrew the correction of {column} of {key} in {given['table_name']}")


@CORRECTIONS.command("table_name version gold sample seed against.score max_cost as_json")
def score(tv: Vault, out: Output, **given: Any) -> None:
    """Measure a draft or version against gold labels or the corrections."""
    out.result(tv.score(**given))


@CORRECTIONS.command("table_name column gold.improve version.improve teacher seed max_cost as_json")
def improve(tv: Vault, out: Output, **given: Any) -> None:
    """Write a draft of a model's column that learns from the checked rows, and score it."""
    out.result(tv.improve(**given))


@CORRECTIONS.command("table_name version.promote all_tables skip_checks process_id as_json")
def promote(
    tv: Vault, table_name: str, version: str | None, all_tables: bool, out: Output, **given: Any
) -> None:
    """Make a version the one that readers and other tables get."""
    if (version is None) != all_tables:
        raise ArgumentError("give either TABLE VERSION, or --all VERSION")
    done = tv.promote(None if all_tables else table_name, version := version or table_name, **given)
    promoted = "every table that has it" if all_tables else table_name
    out.done(done, f"{version} is the current version of {promoted}")
