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
