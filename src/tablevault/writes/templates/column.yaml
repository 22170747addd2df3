# A column builder makes columns for the index builder's rows. Edit the values, then execute the draft.
builder_type: ColumnBuilder
changed_columns: [my_column]
code_module: my_module                        # a file in the vault's code folder
python_function: my_function
arguments:
  text: <<docs.text[self.key]>>               # the cell of "docs" with this row's key
# nthreads: 4                                 # calls in flight
# retries: 2                                  # more tries after an exception
