"""A chat server that takes far less CPU time than any client. It answers with the prompt's count of "a".

Run as a script, it prints its address and serves until its input is closed. It needs only the standard
library, so that it also runs in a peer's environment.
"""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

DELAY = 0.05
MODEL = "gpt-4o-mini"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _reply(request: bytes) -> bytes:
    messages = json.loads(request)["messages"]
    message = {"role": "assistant", "content": str(messages[-1]["content"].count("a") if messages else 0)}
    reply = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 50, "completion_tokens": 1, "total_tokens": 51},
    }
    body = json.dumps(reply).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._data = transport, b""

    def data_received(self, data):
        self._data += data
        head, is_whole, body = self._data.partition(b"\r\n\r\n")
        if is_whole and len(body) == int(_LENGTH.search(head)[1]):
            self._data = b""
            asyncio.get_running_loop().call_later(DELAY, self._transport.write, _reply(body))


async def _serve() -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def fast_server() -> Iterator[str]:
    """Gives its address. It has its own process, so its CPU time is not the client's."""
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


if __name__ == "__main__":
    asyncio.run(_serve())
