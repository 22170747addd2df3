"""Time Curator on the texts in `task.json`, at each number of requests in flight."""

import fcntl
import json
import os
import socket
import struct
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from fast_server import MODEL, fast_server

os.environ |= {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "false",
    "CURATOR_DISABLE_RICH_DISPLAY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TIKTOKEN_CACHE_DIR": str(Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"),
    "OPENAI_API_KEY": "benchmark",
}

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def start_loopback() -> None:
    """In a new network namespace, where it is the only interface, it starts switched off."""
    if "--confined" in sys.argv:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def ask(url: str, texts: list[str], in_flight: int) -> tuple[float, list[str]]:
    from bespokelabs import curator

    limits = {"max_requests_per_minute": 10**8, "max_tokens_per_minute": 10**11}
    options = {"base_url": url, "max_concurrent_requests": in_flight, **limits}
    model = curator.LLM(model_name=MODEL, backend="openai", backend_params=options)
    start = time.process_time()
    answers = model(texts, working_dir=f"cache-{len(texts)}-{in_flight}").dataset
    return time.process_time() - start, list(answers["response"])


task = json.loads(Path("task.json").read_text())
start_loopback()
with fast_server() as url:
    ask(url, task["texts"][:10], 2)
    runs = [ask(url, task["texts"], in_flight) for in_flight in task["in_flight"]]
Path("result.json").write_text(json.dumps([version("bespokelabs-curator"), runs]))
