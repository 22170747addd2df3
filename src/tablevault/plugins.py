"""The names that a package needs to add a builder type."""

from tablevault.builders.context import CallError, record_detail, report_usage, wait
from tablevault.builders.spec import BuilderSpec, Estimate, FieldError, RemoteWork, Setup

__all__ = [
    "BuilderSpec",
    "CallError",
    "Estimate",
    "FieldError",
    "RemoteWork",
    "Setup",
    "record_detail",
    "report_usage",
    "wait",
]
