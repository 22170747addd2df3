"""The one way by which ingested rows enter a table: from a dataframe, files or a folder, in any mode."""
