"""The short way: ingest, build, refresh and run."""
