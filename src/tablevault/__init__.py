"""TableVault: versioned, auditable tables for datasets made with language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tablevault.errors import (
    ArgumentError,
    ArtifactError,
    BudgetError,
    BuilderError,
    CheckError,
    ConflictError,
    ExecutionError,
    FormatError,
    LockError,
    NotFoundError,
    ProcessError,
    StorageError,
    TableReferenceError,
    TableVaultError,
    TableVaultWarning,
)

if TYPE_CHECKING:
    from tablevault.builders.context import report_usage
    from tablevault.builders.steps import step
    from tablevault.engine.plan import Plan
    from tablevault.models.ask import ask, ask_async
    from tablevault.models.recorded_client import recorded
    from tablevault.reads.explain.explanation import Explanation
    from tablevault.reads.processes import Process
    from tablevault.recipes.extracting import extract
    from tablevault.recipes.finding_themes import themes
    from tablevault.recipes.summarising import summarise
    from tablevault.vault import TableVault, current_vault
    from tablevault.writes.build.model_recipes import embed, llm
    from tablevault.writes.build.recipes import Recipe, call, resource

__all__ = [
    "ArgumentError",
    "ArtifactError",
    "BudgetError",
    "BuilderError",
    "CheckError",
    "ConflictError",
    "ExecutionError",
    "Explanation",
    "FormatError",
    "LockError",
    "NotFoundError",
    "Plan",
    "Process",
    "ProcessError",
    "Recipe",
    "StorageError",
    "TableReferenceError",
    "TableVault",
    "TableVaultError",
    "TableVaultWarning",
    "ask",
    "ask_async",
    "call",
    "current_vault",
    "embed",
    "extract",
    "llm",
    "recorded",
    "report_usage",
    "resource",
    "step",
    "summarise",
    "themes",
]

# Loaded on first use, so that importing the package does not load pandas.
_HOMES = {
    "builders.context": ["report_usage"],
    "builders.steps": ["step"],
    "engine.plan": ["Plan"],
    "models.ask": ["ask", "ask_async"],
    "models.recorded_client": ["recorded"],
    "reads.explain.explanation": ["Explanation"],
    "reads.processes": ["Process"],
    "recipes.extracting": ["extract"],
    "recipes.finding_themes": ["themes"],
    "recipes.summarising": ["summarise"],
    "vault": ["TableVault", "current_vault"],
    "writes.build.model_recipes": ["embed", "llm"],
    "writes.build.recipes": ["Recipe", "call", "resource"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
