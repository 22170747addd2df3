"""Make a builder's calls through the provider's batch API, so that none is paid for twice.

A note, a `PendingBatch`, is saved before each batch is created, and deleted only after its results are
recorded. So whenever the process dies, the next one finds the batch and collects it.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import msgspec

from tablevault.builders.context import CallError, Halted, record_detail
from tablevault.builders.spec import RemoteWork
from tablevault.errors import ArtifactError, warn
from tablevault.models.asking import ChatCodec, without_markers
from tablevault.models.endpoint import Endpoint
from tablevault.models.provider import BatchState, Json, PendingBatch
from tablevault.models.refusals import MarkerRefusal, Refusal
from tablevault.models.sender import backoff, handle_refusal, record_refusal

T = TypeVar("T")

_FIRST_POLL, _LONGEST_POLL = 0.1, 60.0
_CANCEL_SECONDS = 900.0
"""How long a stop waits for the provider to finish cancelling. After that a later run collects."""
_MOST_TRIES = 8
_MOST_EMPTY_BATCHES = 3
_ENVELOPE_BYTES = 16
_MARGIN = 4.0
"""A call with no known ceiling is taken to cost at most this many times its estimate."""
_MALFORMED_REPLY = (AttributeError, LookupError, TypeError, ValueError)
"""What a protocol raises on a reply of another shape."""
_NO_SUCH_ROUTE = (404, 405, 501)
_NO_BATCH_API = "This server may have no batch API; check base_url, or turn provider_batch off."


class Batches:
    def __init__(
        self, work: RemoteWork, codec: ChatCodec, endpoint: Endpoint, most_requests: int, most_bytes: int
    ) -> None:
        self._work, self._codec, self._provider, self._endpoint = work, codec, codec.provider, endpoint
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self._notes = msgspec.convert(work.load_notes() or [], list[PendingBatch])
        self._one_at_a_time = False
        self._fills_cache = codec.shared is not None and all(len(note.calls) == 1 for note in self._notes)
        """Until one request has run, each batch holds one, so that the rest read the prompt cache."""
        self._empty_batches = self._failed_creations = 0
        self._highest_cost = 0.0
        self._had_markers = codec.sends_markers

    @property
    def _budget(self) -> float | None:
        return None if self._codec.spec.is_free() else self._work.budget

    def run(self) -> None:
        work = self._work
        if not work.pending and work.halting != "stop":
            # An earlier run's batches matter only for the ledger now, so a missing key is no error.
            with suppress(CallError):
                self._collect()
            return
        delay = _FIRST_POLL
        with suppress(Halted):
            while not work.halting:
                if self._collect():
                    delay = _FIRST_POLL
                self._submit()
                if self._is_waiting():
                    work.sleep(delay)
                    delay = min(delay * 1.5, _LONGEST_POLL)
                elif self._budget == 0 or not work.pending:
                    break
        if work.halting == "stop":
            self._stop()

    def _stop(self) -> None:
        try:
            self._cancel()
        except (CallError, Halted) as error:
            ids = ", ".join(note.id or "one with no id yet" for note in self._notes)
            why = str(error) or "the provider does not answer."
            warn(f"these batches may still run, and the next execution collects them: {ids}. Cause: {why}")

    def _is_waiting(self) -> bool:
        pending = set(self._work.pending)
        return any(not pending.isdisjoint(note.calls) for note in self._notes)

    def _save(self) -> None:
        self._work.save_notes(msgspec.to_builtins(self._notes) or None)

    def _drop(self, note: PendingBatch, results: tuple[str, ...] = ()) -> None:
        self._notes.remove(note)
        self._save()
        # Files go only after their note. If this fails, or the process dies first, they expire.
        for file in filter(None, [note.file, *results]):
            try:
                self._provider.delete_file(self._endpoint, file)
            except Refusal as refusal:
                if refusal.status not in _NO_SUCH_ROUTE:
                    warn(f"the batch file {file} stays at the provider until it expires: {refusal}")

    def _request(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except _MALFORMED_REPLY:
            message = f"{self._endpoint.address.shown} gave a reply that cannot be read. {_NO_BATCH_API}"
            raise Refusal(message, "fail_run", 200) from None

    def _start(self, request: Callable[[], T]) -> T:
        """For the requests that begin a batch, which show whether the server has the API at all."""
        try:
            return self._request(request)
        except Refusal as refusal:
            is_not_json = refusal.status is None and refusal.body is not None
            if refusal.status not in _NO_SUCH_ROUTE and not is_not_json:
                raise
            said = f"answered {refusal.status}" if refusal.status else "did not answer with JSON"
            message = f"{self._endpoint.address.shown} {said}. {_NO_BATCH_API}"
            raise Refusal(message, "fail_run", 404) from None

    def _with_retries(self, request: Callable[[], T]) -> T:
        """Retry after transient refusals. Only for requests that are safe to repeat."""
        tries = 0
        while True:
            try:
                return self._request(request)
            except Refusal as refusal:
                tries += 1
                self._back_off(refusal, tries)

    def _back_off(self, refusal: Refusal, tries: int) -> None:
        is_needed = self._work.halting == "stop" or self._work.pending
        if not refusal.is_transient or tries >= _MOST_TRIES or not is_needed:
            raise refusal
        handle_refusal(refusal)
        self._work.sleep(backoff(tries - 1) if refusal.retry_after is None else refusal.retry_after)
        if self._work.halting == "pause" or (self._work.halting and tries > 2):
            raise Halted

    def _submit(self) -> None:
        work = self._work
        # The cost of an unfinished batch is unknown, so under a cap the next round waits for it.
        if self._is_waiting() and (self._budget is not None or self._one_at_a_time or self._fills_cache):
            return
        submitted = {call for note in self._notes for call in note.calls}
        calls = [call for call in work.pending if call not in submitted]
        for tag, lines in self._groups(calls[:1] if self._fills_cache else calls):
            if work.halting or not self._create(tag, lines) or self._one_at_a_time:
                return

    def _groups(self, calls: list[str]) -> Iterator[tuple[str, dict[str, bytes]]]:
        """Batches within the limits on count and bytes, and together within the budget but for one call."""
        left, most = self._budget, self._most_bytes
        tag, size = secrets.token_hex(6), _ENVELOPE_BYTES
        lines: dict[str, bytes] = {}
        for call in calls:
            if self._work.halting or (left is not None and left <= 0):
                break
            try:
                question = self._codec.question(self._work.arguments(call))
                request = self._codec.request(question)
                line = self._line(tag, call, request)
                if _ENVELOPE_BYTES + len(line) + 1 > most:
                    raise CallError(f"its request has {len(line):,} bytes, and a batch holds {most:,}")
            except (CallError, ArtifactError) as error:
                self._work.settle(call, partial(_fail, str(error)))
                continue
            if len(lines) == self._most_requests or size + len(line) + 1 > most:
                yield tag, lines
                tag, size, lines = secrets.token_hex(6), _ENVELOPE_BYTES, {}
                line = self._line(tag, call, request)
            lines[call] = line
            size += len(line) + 1
            if left is not None:
                estimate = self._codec.estimate(question)
                left -= max(estimate.ceiling or _MARGIN * (estimate.cost or 0.0), self._highest_cost)
        if lines:
            yield tag, lines

    def _line(self, tag: str, call: str, request: Json) -> bytes:
        return json.dumps(self._provider.batch_line(f"{tag}-{call}", request), separators=(",", ":")).encode()

    def _create(self, tag: str, calls: dict[str, bytes]) -> bool:
        lines = list(calls.values())
        self._endpoint.connect()
        file = self._with_retries(lambda: self._start(partial(self._provider.upload, self._endpoint, lines)))
        note = PendingBatch(tag, list(calls), time.time(), file)
        self._notes.append(note)
        self._save()
        try:
            note.id = self._start(partial(self._provider.create_batch, self._endpoint, lines, file))
        except Refusal as refusal:
            # After a server error or silence the batch may exist, so its note stays, to be looked up.
            if refusal.status is not None and refusal.status < 500:
                self._drop(note)
            self._failed_creations += 1
            self._back_off(refusal, self._failed_creations)
            return False
        self._failed_creations = 0
        self._save()
        return True

    def _identify(self, note: PendingBatch) -> str | None:
        """The batch's id. If it was never created, its note is dropped."""
        if note.id is None:
            others = [*note.wrong_guesses, *(each.id for each in self._notes if each.id)]
            note.id = self._with_retries(partial(self._provider.find_batch, self._endpoint, note, others))
            note.is_guess = note.file is None
            if note.id is None:
                self._drop(note)
            else:
                self._save()
        return note.id

    def _collect(self) -> bool:
        """Record the results of the batches that have ended. Returns whether any had."""
        count = len(self._notes)
        for note in list(self._notes):
            if (batch := self._identify(note)) is None:
                continue
            try:
                state = self._with_retries(partial(self._provider.batch_state, self._endpoint, batch))
                if state.is_over:
                    self._finish(note, batch, state)
            except Refusal as refusal:
                if refusal.status != 404:
                    raise
                self._drop(note)
                why = f"the provider no longer has batch {batch}, or it belongs to another key."
                raise CallError(f"{why} Resuming sends its requests again.", "pause") from None
        return len(self._notes) < count

    def _finish(self, note: PendingBatch, batch: str, state: BatchState) -> None:
        work, pending = self._work, set(self._work.pending)
        seen = ran = 0
        for call, result in self._results(note, state):
            seen += 1
            ran += result is not None
            self._fills_cache &= result is None
            receipt = f"{batch}/{call}"
            if result is not None and not work.is_recorded(receipt):
                work.settle(call, partial(self._answer, call in pending, call, batch, receipt, result))
        if note.is_guess and not seen:
            note.id, note.is_cancelled = None, False
            note.wrong_guesses.append(batch)
            self._save()
            return
        self._drop(note, state.files)
        if work.halting or set(work.pending).isdisjoint(note.calls):
            return
        self._empty_batches = 0 if ran else self._empty_batches + 1
        if state.was_too_large and len(note.calls) > 1:  # over the account's limit on queued tokens
            self._most_requests = min(self._most_requests, len(note.calls) // 2)
            self._one_at_a_time, self._empty_batches = True, 0
        elif state.failure:
            pauses = state.failure.then == "pause" or state.was_too_large
            raise CallError(f"batch {batch} failed: {state.failure}", "pause" if pauses else "fail_run")
        elif state.was_cancelled and not note.is_cancelled:
            raise CallError(f"batch {batch} was cancelled at the provider. Resuming sends the rest.", "pause")
        elif self._empty_batches >= _MOST_EMPTY_BATCHES and not self._is_waiting():
            raise CallError(f"{self._empty_batches} batches in a row ended with nothing done.", "pause")

    def _results(self, note: PendingBatch, state: BatchState) -> Iterator[tuple[str, Json | Refusal | None]]:
        calls = {f"{note.tag}-{call}": call for call in note.calls}
        for path in state.results:
            for text in self._with_retries(partial(self._endpoint.download, path)).splitlines():
                line = self._endpoint.parse(text) if text.strip() else {}
                if call := calls.get(str(line.get("custom_id"))):
                    try:
                        result = self._provider.batch_result(self._endpoint, line)
                    except _MALFORMED_REPLY:
                        result = Refusal("its result in the batch cannot be read", "retry", body=line)
                    yield call, result

    def _answer(self, is_pending: bool, call: str, batch: str, receipt: str, result: Json | Refusal) -> Any:
        record_detail(batch=batch, receipt=receipt)
        try:
            question = self._codec.question(self._work.arguments(call)) if is_pending else None
        except (CallError, ArtifactError):  # its file has been damaged since, but the answer is paid for
            question = None
        self._codec.record_question(question)
        if isinstance(result, Refusal):
            record_refusal(result)
            if isinstance(result, MarkerRefusal) and self._had_markers:
                self._codec = without_markers(self._codec)
                raise CallError(str(result), "retry")
            raise CallError(str(result), "retry" if result.is_transient else result.then)
        answer = self._codec.record_reply(result, question)
        if answer.usage and self._budget is not None:
            cost = self._codec.pricing.cost(answer.usage, answer.model)
            self._highest_cost = max(self._highest_cost, cost or 0.0)
        return self._codec.cell(answer, question)

    def _cancel(self) -> None:
        for note in list(self._notes):
            batch = self._identify(note)
            if batch is None or note.is_guess:  # a guess may be somebody else's batch
                continue
            note.is_cancelled = True
            self._save()
            try:
                self._with_retries(partial(self._provider.cancel_batch, self._endpoint, batch))
            except Refusal as refusal:
                if refusal.status not in (400, 404, 409):  # it is over already
                    raise
        delay, deadline = _FIRST_POLL, time.monotonic() + _CANCEL_SECONDS
        self._collect()
        while any(note.is_cancelled for note in self._notes) and time.monotonic() < deadline:
            self._work.sleep(delay)
            if self._work.halting != "stop":
                raise Halted
            delay = min(delay * 1.5, 10.0)
            self._collect()


def _fail(message: str) -> NoReturn:
    raise CallError(message, "fail_row")
