"""The row workload in the package that came with the papers, with builders like those that they print."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from tablevault.core import TableVault

FILES = {
    "work.py": "def count(text):\n    return text.count('a')\n",
    "counts_index.yaml": """
builder_type: IndexBuilder
changed_columns: [id]
primary_key: [id]
dtypes: {id: Int64}
python_function: create_data_table_from_table
code_module: table_generation
is_custom: false
return_type: dataframe
arguments:
  df: <<docs.id>>
""",
    "answer.yaml": """
builder_type: ColumnBuilder
changed_columns: [answer]
dtypes: {answer: Int64}
python_function: count
code_module: work
is_custom: true
return_type: row-wise
arguments:
  text: <<docs.text[id::<<self.id[index]>>]>>
""",
}


def load(table: str, docs: pd.DataFrame) -> None:
    for name, text in FILES.items():
        Path(name).write_text(text)
    tv = TableVault(table, "benchmark", create=True)
    tv.create_table("docs")
    tv.create_instance("docs", external_edit=True)
    tv.write_instance(docs, "docs")
    tv.create_code_module(copy_dir="work.py")
    tv.create_table("counts")
    tv.create_instance("counts")
    for name in ("counts_index.yaml", "answer.yaml"):
        tv.create_builder_file(table_name="counts", copy_dir=name)


def compute(table: str) -> None:
    TableVault(table, "benchmark").execute_instance("counts")


def read(table: str) -> Iterable[tuple[int, int]]:
    frame, _ = TableVault(table, "benchmark").get_dataframe("counts")
    return zip(frame["id"], frame["answer"], strict=True)
