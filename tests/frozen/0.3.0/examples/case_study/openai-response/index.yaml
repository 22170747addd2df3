builder_type: IndexBuilder
changed_columns: [file_name]
primary_key: [file_name]
code_module: table_generation
python_function: create_data_table_from_table
arguments:
  df: <<document-store.file_name>>
