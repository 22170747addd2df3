builder_type: IndexBuilder
changed_columns: [file_name, artifact_name]
primary_key: [file_name]
code_module: table_generation
python_function: create_paper_table_from_folder
arguments:
  folder_dir: _stories  # relative to the workflow folder
  artifact_folder: ~artifact_folder~
dtypes:
  artifact_name: artifact_string
