"""Read table files: CSV, TSV, workbooks, JSON and Parquet. Start at `files.py`."""
