"""The one agent that a server acts for: its name, and what it may still spend."""

import datetime as dt
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tablevault import BudgetError, LockError, ProcessError, TableVault

_SPENT = """
    SELECT coalesce(sum(cost), 0) AS cost, count(*) FILTER (unpriced) AS unpriced
    FROM _calls WHERE root_author = ? AND epoch(time) >= ?
"""
_ROUNDING = 1e-9


class Agent:
    def __init__(self, path: str | os.PathLike[str], author: str | None, max_cost: float | None) -> None:
        self.vault = TableVault(path, "agent" if author is None else author, create=False, progress=False)
        self.max_cost = max_cost
        self._is_named = author is not None
        self._since = dt.datetime.now(dt.UTC).timestamp()
        self._started: set[str] = set()
        self._name_lock, self._budget_lock = threading.Lock(), threading.Lock()

    def set_client_name(self, client: str | None) -> None:
        """Name the author after the client, once. The prefix distinguishes it from people and operations."""
        with self._name_lock:
            if not self._is_named and client:
                self.vault = TableVault(self.vault.path, f"agent:{client[:80]}", create=False, progress=False)
            self._is_named = True

    def budget_left(self) -> float | None:
        """USD left under the cap, by the ledger: failed runs, previews, plans and children all count."""
        if self.max_cost is None:
            return None
        spent = self.vault.sql(_SPENT, parameters=[self.vault.author, self._since]).iloc[0]
        left = 0.0 if spent["unpriced"] else self.max_cost - float(spent["cost"])
        return left if left > _ROUNDING else 0.0

    @contextmanager
    def spending(self) -> Iterator[float | None]:
        """Gives the cap for one run. Runs under a cap take turns, or each could spend all that is left."""
        if self.max_cost is None:
            yield None
            return
        with self._budget_lock:
            for running in self._running():
                advice = "wait for it with get_process, or end it with stop_process"
                raise LockError(f"{running} is still running, and under a cost cap runs take turns; {advice}")
            # A cap of zero would still let an index builder run, and that may cost money.
            if (left := self.budget_left()) == 0:
                raise BudgetError(f"this server's max_cost of ${self.max_cost:g} is used up.")
            yield left

    def start(self, run: Callable[..., str], wait: float) -> dict[str, Any]:
        """Start an operation in the background, so that a long one outlasts the client's time limit."""
        with self.spending() as cap:
            process_id = run(background=True, max_cost=cap)
            self._started.add(process_id)
        return self.process(process_id, wait)

    def process(self, process_id: str, wait: float = 0) -> dict[str, Any]:
        with suppress(ProcessError):  # it is still running, as the answer says
            self.vault.wait_process(process_id, wait)
        found = self.vault.get_process(process_id).to_dict()
        return found if self.max_cost is None else {**found, "budget_left": self.budget_left()}

    def pause_running(self) -> None:
        """Pause this agent's operations, so that they stop spending once the client has disconnected."""
        for process_id in self._running():
            with suppress(ProcessError):  # it ended just now
                self.vault.pause_process(process_id)

    def _running(self) -> list[str]:
        """Its running operations, with the children that have outlived their parents."""

        def is_ours(process_id: str | None) -> bool:
            return process_id is not None and (
                process_id in self._started or is_ours(self.vault.get_process(process_id).parent)
            )

        active = self.vault.get_active_processes().values()
        return [each.id for each in active if each.status == "running" and is_ours(each.id)]
