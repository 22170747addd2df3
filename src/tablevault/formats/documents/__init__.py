"""Read the text of documents: PDF, Office, HTML, email and others. Start at `files.py`."""
