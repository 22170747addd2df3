"""The text of new builder files and modules that were given none."""

INDEX = """\
# The index builder makes the rows. Edit the values, then execute the draft.
builder_type: IndexBuilder
changed_columns: [file_name, artifact_name]   # the columns that the function gives
primary_key: [file_name]                      # unique and never null
code_module: table_generation                 # a built-in module, or one in the vault's code folder
python_function: create_paper_table_from_folder
arguments:
  folder_dir: path/to/documents
  artifact_folder: ~artifact_folder~
dtypes:
  artifact_name: artifact_string
"""

COLUMN = """\
# A column builder makes columns for the index builder's rows. Edit the values, then execute the draft.
builder_type: ColumnBuilder
changed_columns: [my_column]
code_module: my_module                        # a file in the vault's code folder
python_function: my_function
arguments:
  text: <<docs.text[self.key]>>               # the cell of "docs" with this row's key
# nthreads: 4                                 # calls in flight
# retries: 2                                  # more tries after an exception
"""

MODULE = """\
# Functions for builders. A builder's arguments arrive by name.


def my_function(text):
    return len(text.split())
"""
