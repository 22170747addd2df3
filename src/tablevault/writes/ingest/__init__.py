"""`ingest`: bring in a folder of documents, table files, or a dataframe."""
