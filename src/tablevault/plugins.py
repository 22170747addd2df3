"""The names that a package needs to add a builder type or a recipe."""

from tablevault.builders.context import CallError, record_detail, report_usage, wait
from tablevault.builders.spec import BuilderSpec, Estimate, FieldError, RemoteWork, Setup
from tablevault.models.ask import estimate

__all__ = [
    "BuilderSpec",
    "CallError",
    "Estimate",
    "FieldError",
    "RemoteWork",
    "Setup",
    "estimate",
    "record_detail",
    "report_usage",
    "wait",
]
