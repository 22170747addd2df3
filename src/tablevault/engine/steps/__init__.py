"""Run one builder: find its arguments, reuse what is on record, and shape its results into columns."""
