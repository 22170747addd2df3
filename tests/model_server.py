"""A stand-in for OpenAI and Anthropic on loopback: chat, responses, embeddings, files and batches.

    with ModelServer(lambda request: request.prompt.upper()) as server:
        llm("...", model="openai/gpt-4o-mini", base_url=server.url)      # or anthropic/...
        embed("...", model="openai/text-embedding-3-small", base_url=server.url)

`server.answer` takes each `Request`, on that request's own thread, and may block. It gives text, a
dict or list (sent as JSON text), a `Reply`, an `Error`, or None for the default: a value that fits
the schema, else an echo of the prompt, and for embeddings `vector_of` each text.

`server.requests` lists what arrived, `server.billed` the (input, output) tokens of each answer, and
`server.peak` the most in flight. A batch is answered at once, in shuffled order, unless
`server.on_batch` is replaced; then it waits in `server.batches` for `finish()` or a cancel.

With `server.cache = PromptCache()`, a request is billed for all its text, by its provider's cache rules.
"""

import json
import random
import re
import socket
import threading
import time
import zlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

DIMENSIONS = 256


@dataclass
class Request:
    provider: str
    """openai or anthropic."""
    body: dict
    headers: dict = field(default_factory=dict)
    """With names in lower case. A request in a batch has none."""
    time: float = field(default_factory=time.monotonic)
    path: str = ""
    """With its query."""

    @property
    def is_responses(self):
        return self.path.partition("?")[0].endswith("/responses")

    @property
    def system(self):
        return "".join(part["text"] for role, part in self.parts if role == "system")

    @property
    def parts(self):
        """The role and the part, for all that the model reads."""
        lead = {"role": "system", "content": self.body.get("system") or self.body.get("instructions") or []}
        found = []
        for message in [lead, *self.body.get("input" if self.is_responses else "messages", ())]:
            role, content = message["role"].replace("developer", "system"), message["content"]
            found += [(role, part) for part in ([{"text": content}] if isinstance(content, str) else content)]
        return found

    @property
    def texts(self):
        """The inputs of an embedding request, else None."""
        given = None if self.is_responses else self.body.get("input")
        return [given] if isinstance(given, str) else given

    @property
    def turns(self):
        return self.body["input" if self.is_responses else "messages"]

    @property
    def feedback(self):
        """What a retry says of the answer before it. `prompt` is then still the question."""
        last = self.turns[-1].get("content")
        return last if isinstance(last, str) and last.startswith("That answer was rejected") else None

    @property
    def results(self):
        """Of the tools that were called so far."""
        found = []
        for turn in self.turns:
            parts = turn["content"] if isinstance(turn.get("content"), list) else ()
            found += [part["content"] for part in parts if part["type"] == "tool_result"]
            found += [turn["content"]] if turn.get("role") == "tool" else []
            found += [turn["output"]] if turn.get("type") == "function_call_output" else []
        return found

    @property
    def question(self):
        """The first message of the user."""
        return next(each["content"] for each in self.turns if each.get("role") == "user")

    @property
    def prompt(self):
        if self.texts is not None:
            return "\n".join(self.texts)
        content = self.turns[-3 if self.feedback else -1].get("content") or ""
        if isinstance(content, str):
            return content
        texts = (part["text"] + ("" if _is_marked(part) else "\n") for part in content if "text" in part)
        return "".join(texts).removesuffix("\n")

    @property
    def schema(self):
        if self.is_responses:
            return self.body.get("text", {}).get("format", {}).get("schema")
        if self.provider == "openai":
            return self.body.get("response_format", {}).get("json_schema", {}).get("schema")
        return self.body.get("output_config", {}).get("format", {}).get("schema")


def _is_marked(part):
    return "cache_control" in part or "prompt_cache_breakpoint" in part


class PromptCache:
    """Each provider's rules, at four characters a token. A write can be read once it is answered.

    Claude caches only up to a marker. GPT-5.6 and later do so too, and unless the mode is explicit they put
    one at the end of the request. Earlier GPT models cache any start, in steps of 128 tokens, for nothing.
    """

    def __init__(self):
        self._starts = set()

    def look_up(self, request):
        """The tokens in all, those read, those written, and a function that does the writing."""
        model, text, ends = request.body["model"], "", []
        has_breakpoints = model.startswith(("gpt-5.6", "gpt-6"))
        marker = "cache_control" if "claude" in model else "prompt_cache_breakpoint"
        for role, part in request.parts:
            text += part.get("text") or json.dumps({**part, marker: None}, sort_keys=True)
            assert part.get("text", "a file").strip(), "a blank part is refused"
            assert not (request.is_responses and role == "assistant" and marker in part)
            ends += [len(text)] if marker in part else []
        is_automatic = "claude" not in model and not has_breakpoints
        if is_automatic:
            ends = range(0, len(text), 4 * 128)
        elif has_breakpoints and request.body.get("prompt_cache_options", {}).get("mode") != "explicit":
            ends.append(len(text))
        fewest = 4096 if "haiku-4-5" in model else 1024
        starts = {(model, text[:end]) for end in ends if end >= 4 * fewest}
        read, longest = (
            max((len(s) // 4 for _, s in each), default=0) for each in (starts & self._starts, starts)
        )
        return (
            len(text) // 4,
            read,
            0 if is_automatic else longest - read,
            lambda: self._starts.update(starts),
        )


@dataclass
class Reply:
    text: str | None = ""
    finish: str = "stop"
    """stop, length or refusal."""
    input_tokens: int | None = None
    """Default: one for each four characters. Cached tokens are among them."""
    output_tokens: int | None = None
    cached_tokens: int = 0
    cache_writes: int = 0
    model: str | None = None
    raw: bytes | None = None
    """Sent with status 200 in place of all the rest."""
    usage: dict = field(default_factory=dict)
    """Laid over the reply's usage."""
    message: dict = field(default_factory=dict)
    """Laid over a chat reply's message."""
    extra: dict = field(default_factory=dict)
    """Laid over the reply."""
    calls: tuple = ()
    """The name and the arguments of each tool that it calls."""


def calling(name, **arguments):
    return Reply(None, calls=((name, arguments),))


@dataclass
class Error:
    status: int
    message: str = "It failed."
    code: str | None = None
    headers: dict = field(default_factory=dict)
    sent: object = None
    """The body, in place of the provider's usual one."""

    def body(self, provider):
        if self.sent is not None:
            return self.sent
        if provider == "openai":
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
            return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}
        kind = _ANTHROPIC_ERRORS.get(self.status, "api_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}


_ANTHROPIC_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def vector_of(text):
    """Texts that share words get vectors that are near."""
    vector = [0.0] * DIMENSIONS
    for word in re.findall(r"\w+", text.lower()):
        vector[zlib.crc32(word.encode()) % DIMENSIONS] += 1
    return vector


def example_of(schema, root=None):
    root = root or schema
    if "$ref" in schema:
        return example_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    if "anyOf" in schema:
        return example_of(schema["anyOf"][0], root)
    kind = schema["type"][0] if isinstance(schema.get("type"), list) else schema.get("type")
    if kind == "object":
        return {name: example_of(part, root) for name, part in schema.get("properties", {}).items()}
    if kind == "array" and schema.get("minItems"):
        return [example_of(schema["items"], root)] * schema["minItems"]
    return {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": []}.get(kind)


class Batch:
    def __init__(self, server, provider, requests, size, file=None):
        self._server, self.provider, self.file = server, provider, file
        self.requests = requests
        """Each `Request` by its custom id."""
        self.size = size
        """In bytes."""
        self.id = f"batch_{len(server.batches)}"
        self.created = time.time()
        self.status, self.code = "in_progress", None
        self.polls = 0
        self.done_when_cancelled = 0
        self._lines = []

    def finish(self, done=None, status=None, code=None):
        """Answer the first `done` requests. The rest expire, or `status` is cancelled or failed."""
        done = len(self.requests) if done is None else done
        status = status or ("completed" if done >= len(self.requests) else "expired")
        lines = [
            self._line(name, self._server.respond(request) if at < done else None, status)
            for at, (name, request) in enumerate(self.requests.items())
            if status != "failed"
        ]
        random.Random(0).shuffle(lines)
        if self.provider == "openai":
            for kind, is_good in (("output", True), ("error", False)):
                if chosen := [line for good, line in lines if good == is_good]:
                    self._server.files[f"file-{self.id}-{kind}"] = _json_lines(chosen)
        self._lines, self.code, self.status = [line for _, line in lines], code, status

    def _line(self, name, response, status):
        is_good = response is not None and response[0] == 200
        if self.provider == "openai":
            given = response and {"status_code": response[0], "request_id": "req", "body": response[1]}
            error = None if response else {"code": f"batch_{status}", "message": "It did not run."}
            return is_good, {"id": "batch_req", "custom_id": name, "response": given, "error": error}
        if response is None:
            result = {"type": "canceled" if status == "cancelled" else "expired"}
        else:
            kind, place = ("succeeded", "message") if is_good else ("errored", "error")
            result = {"type": kind, place: response[1]}
        return is_good, {"custom_id": name, "result": result}

    def view(self):
        status = self.status
        if self.provider == "openai":
            files = {f"{kind}_file_id": f"file-{self.id}-{kind}" for kind in ("output", "error")}
            errors = {"object": "list", "data": [{"code": self.code, "message": "It was turned down."}]}
            return {
                "id": self.id,
                "object": "batch",
                "endpoint": "/v1/chat/completions",
                "completion_window": "24h",
                "created_at": int(self.created),
                "input_file_id": self.file,
                "status": status,
                "errors": errors if status == "failed" else None,
                **{name: file if file in self._server.files else None for name, file in files.items()},
            }
        created = datetime.fromtimestamp(self.created, UTC).isoformat()
        is_over = status != "in_progress"
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for kind in [line["result"]["type"] for line in self._lines] or ["processing"] * len(self.requests):
            counts[kind] += 1
        return {
            "id": self.id,
            "type": "message_batch",
            "created_at": created,
            "expires_at": created,
            "processing_status": "ended" if is_over else "in_progress",
            "cancel_initiated_at": created if status == "cancelled" else None,
            "request_counts": counts,
            "results_url": f"{self._server.url}/messages/batches/{self.id}/results" if is_over else None,
        }


class ModelServer:
    def __init__(self, answer=None, *, delay=0.0, key=None, port=0, tls=None):
        """`delay` is the seconds that each answer takes. With `key`, any other key gets 401.

        `tls` is an `SSLContext` with the server's certificate.
        """
        self.answer, self.delay, self.key = answer or (lambda request: None), delay, key
        self.on_batch = lambda batch: batch.finish()
        """Runs before the reply to a batch's creation. An `Error` that it gives becomes that reply."""
        self.requests, self.billed, self.batches, self.files = [], [], [], {}
        self.uploads = []
        """The whole form of each upload."""
        self.other_routes = {}
        """For a path, a function from the request's body to the status and body of the reply."""
        self.cache = None
        self.in_flight = self.peak = 0
        self._changed = threading.Condition()
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}/v1"
        """The `base_url` for both providers."""

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def wait_until(self, condition, timeout=60):
        """Block until `condition()` holds."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while not condition():
                assert time.monotonic() < deadline, "the server never reached that state"
                self._changed.wait(0.02)

    def respond(self, request):
        """The status, body and headers for one chat or embedding request."""
        with self._changed:
            self.requests.append(request)
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            self._changed.notify_all()
        cached = self.cache and self.cache.look_up(request)
        try:
            time.sleep(self.delay if request.headers else 0)
            given = self.refusal(request.headers) if request.headers else None
            given = given or self.answer(request)
        finally:
            with self._changed:
                self.in_flight -= 1
        if isinstance(given, Error):
            return given.status, given.body(request.provider), given.headers
        if given is None:
            given = example_of(request.schema) if request.schema else f"echo: {request.prompt}"
        if not isinstance(given, Reply):
            given = Reply(given if isinstance(given, str) else json.dumps(given))
        if given.raw is not None:
            return 200, given.raw, {}
        if cached:
            total, read, written, write = cached
            given = replace(given, input_tokens=total, cached_tokens=read, cache_writes=written)
            write()
        body = self._bill(request, given)
        return 200, {**body, "usage": body["usage"] | given.usage, **given.extra}, {}

    def refusal(self, headers):
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if self.key not in (None, key):
            return Error(401, f"Incorrect API key provided: {key}", "invalid_api_key")
        return None

    def _bill(self, request, reply):
        given = len(request.prompt) // 4 + 1 if reply.input_tokens is None else reply.input_tokens
        made = len(reply.text or "") // 4 + 1 if reply.output_tokens is None else reply.output_tokens
        self.billed.append((given, made if request.texts is None else 0))
        model, cached = reply.model or request.body.get("model", "claude"), reply.cached_tokens
        if request.texts is not None:
            vectors = map(vector_of, request.texts)
            data = [
                {"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(vectors)
            ]
            usage = {"prompt_tokens": given, "total_tokens": given}
            return {"object": "list", "model": model, "data": data[::-1], "usage": usage}
        uses = [(f"use{len(self.billed)}x{at}", *each) for at, each in enumerate(reply.calls)]
        if request.provider == "anthropic":
            reason = {"stop": "end_turn", "length": "max_tokens"}.get(reply.finish, reply.finish)
            usage = {"input_tokens": given - cached, "output_tokens": made, "cache_read_input_tokens": cached}
            if written := reply.cache_writes:
                usage |= {"input_tokens": given - cached - written, "cache_creation_input_tokens": written}
                if any(part.get("cache_control", {}).get("ttl") == "1h" for _, part in request.parts):
                    usage["cache_creation"] = {"ephemeral_1h_input_tokens": written}
            content = [] if reply.text is None else [{"type": "text", "text": reply.text}]
            content += [
                {"type": "tool_use", "id": use, "name": name, "input": each} for use, name, each in uses
            ]
            reason = "tool_use" if uses else reason
            head = {"id": "msg_1", "type": "message", "role": "assistant", "model": model}
            return {**head, "content": content, "stop_reason": reason, "stop_sequence": None, "usage": usage}
        refused = reply.finish == "refusal"
        details = {"cached_tokens": cached, "cache_write_tokens": reply.cache_writes}
        if request.is_responses:
            part = (
                {"type": "refusal", "refusal": reply.text}
                if refused
                else {"type": "output_text", "text": reply.text}
            )
            output = [{"type": "message", "role": "assistant", "content": [part]}]
            if uses:
                output = [
                    {"type": "function_call", "call_id": use, "name": name, "arguments": json.dumps(each)}
                    for use, name, each in uses
                ]
            cut = {"reason": "max_output_tokens"} if reply.finish == "length" else None
            ending = {
                "status": "incomplete" if cut else "completed",
                "incomplete_details": cut,
                "error": None,
            }
            usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
            usage["input_tokens_details"] = details
            return {
                "id": "resp_1",
                "object": "response",
                "model": model,
                "output": output,
                "usage": usage,
                **ending,
            }
        message = {"role": "assistant", "content": None, "refusal": None}
        message["refusal" if refused else "content"] = reply.text
        choice = {
            "index": 0,
            "message": message | reply.message,
            "finish_reason": "stop" if refused else reply.finish,
        }
        if uses:
            choice["finish_reason"] = "tool_calls"
            choice["message"]["tool_calls"] = [
                {"id": use, "type": "function", "function": {"name": name, "arguments": json.dumps(each)}}
                for use, name, each in uses
            ]
        usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        usage["prompt_tokens_details"] = details
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": int(time.time()), "model": model}
        return {**head, "choices": [choice], "usage": usage}

    def route(self, method, target, headers, data):
        path = urlsplit(target).path  # as a proxy, it gets the whole URL
        if path in self.other_routes:
            return *self.other_routes[path](json.loads(data or "null")), {}
        path = re.sub("^/openai(/v1|/deployments/[^/]+)?", "/v1", path)  # Azure
        if path.endswith(("/invoke", "awPredict")):  # Bedrock and Vertex
            path = "/v1/messages"
        provider = "anthropic" if path.startswith("/v1/messages") else "openai"
        if path in ("/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/v1/messages"):
            request = Request(provider, json.loads(data), headers, path=target)
            status, body, extra = self.respond(request)
            if status == 200 and provider == "anthropic" and request.body.get("stream"):
                return (
                    status,
                    body if isinstance(body, bytes) else _events(body),
                    {"Content-Type": "text/event-stream"},
                )
            return status, body, extra
        steps = path.removeprefix("/v1/").removeprefix("messages/").split("/")
        found = self.refusal(headers) or self._manage(provider, method, steps, data)
        if isinstance(found, Error):
            return found.status, found.body(provider), found.headers
        return 200, found, {}

    def _manage(self, provider, method, steps, data):
        batches = {batch.id: batch for batch in self.batches if batch.provider == provider}
        match method, steps:
            case "POST", ["files"]:
                name = f"file-{len(self.uploads)}"
                self.uploads.append(data)
                self.files[name] = (
                    data.partition(b"filename=")[2].partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0]
                )
                return {"id": name, "object": "file", "bytes": len(self.files[name]), "purpose": "batch"}
            case "GET", ["files", name, "content"] if name in self.files:
                return self.files[name]
            case "DELETE", ["files", name] if name in self.files:
                del self.files[name]
                return {"id": name, "object": "file", "deleted": True}
            case "POST", ["batches"]:
                return self._create_batch(provider, data)
            case "GET", ["batches"]:
                return {"data": [batch.view() for batch in reversed(batches.values())], "has_more": False}
            case "GET", ["batches", name] if name in batches:
                batches[name].polls += 1
                return batches[name].view()
            case "GET", ["batches", name, "results"] if name in batches:
                return _json_lines(batches[name]._lines)
            case "POST", ["batches", name, "cancel"] if name in batches:
                if batches[name].status != "in_progress":
                    return Error(409 if provider == "openai" else 400, "The batch is over.")
                batches[name].finish(batches[name].done_when_cancelled, "cancelled")
                return batches[name].view()
        return Error(404, "There is no such thing.")

    def _create_batch(self, provider, data):
        file = (asked := json.loads(data)).get("input_file_id")
        data = self.files[file] if file else data
        lines = [json.loads(line) for line in data.splitlines()] if file else json.loads(data)["requests"]
        requests = {
            line["custom_id"]: Request(provider, line["body" if file else "params"], path=line.get("url", ""))
            for line in lines
        }
        if len(requests) < len(lines) or not all(re.fullmatch(r"[\w-]{1,64}", name) for name in requests):
            return Error(400, "Each custom_id must be unique and well formed.")
        batch = Batch(self, provider, requests, len(data), file)
        batch.results_expire = asked.get("output_expires_after")
        self.batches.append(batch)
        error = self.on_batch(batch)
        return error if isinstance(error, Error) else batch.view()


def _json_lines(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _events(message):
    start = {**message, "content": [], "stop_reason": None, "usage": {**message["usage"], "output_tokens": 1}}
    end = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    events = {
        "message_start": {"message": start},
        "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
        "content_block_delta": {"index": 0, "delta": {**message["content"][0], "type": "text_delta"}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": end, "usage": {"output_tokens": message["usage"]["output_tokens"]}},
        "message_stop": {},
    }
    texts = (
        f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in events.items()
    )
    return "".join(texts).encode()


class _Http(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            super().handle()
        except ConnectionError:  # the client was killed, or gave up waiting
            self.close_connection = True

    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(data := self.rfile.read(size)) < size:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, body, extra = self.server.owner.route(self.command, self.path, headers, data)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
