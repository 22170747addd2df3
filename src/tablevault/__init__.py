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
    "Explanation": "reads.explain.explanation",
    "Plan": "engine.plan",
    "Process": "reads.processes",
    "Recipe": "writes.build.recipes",
    "TableVault": "vault",
    "ask": "models.ask",
    "ask_async": "models.ask",
    "recorded": "models.recorded_client",
    "step": "builders.steps",
    "call": "writes.build.recipes",
    "current_vault": "vault",
    "embed": "writes.build.model_recipes",
    "llm": "writes.build.model_recipes",
    "report_usage": "builders.context",
    "resource": "writes.build.recipes",
    "extract": "recipes.extracting",
    "summarise": "recipes.summarising",
    "themes": "recipes.finding_themes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
