"""Serve one vault's review page on loopback."""

import errno
import os
import secrets
import signal
import socket
import threading
import webbrowser
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from tablevault.errors import ArgumentError, ProcessError, TableVaultError
from tablevault.vault import TableVault

_LOOPBACK = "127.0.0.1"
_EXTRA = ("starlette", "uvicorn")


def serve(tv: TableVault, port: int = 0, open_browser: bool = True, read_only: bool = False) -> None:
    """Print the page's URL and serve it until Ctrl-C or SIGTERM. Port 0 takes any free one.

    Raises `TableVaultError` if the `ui` extra is not installed or the port cannot be used.
    """
    server = ReviewServer(tv, port, read_only=read_only)
    mode = " (read-only)" if read_only else ""
    is_main = threading.current_thread() is threading.main_thread()
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        # Uvicorn raises SIGTERM again once it has stopped, and by default that ends the process at once.
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Review page{mode}: {server.url}\nPress Ctrl-C to stop.", flush=True)
        if open_browser:  # some browsers keep the caller waiting until they close
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.run()


class ReviewServer:
    """It listens from the moment it is made, so a request to `url` waits for `run` and is not refused."""

    def __init__(self, tv: TableVault, port: int = 0, *, read_only: bool = False) -> None:
        if missing := [name for name in _EXTRA if find_spec(name) is None]:
            raise TableVaultError(
                f"the review page needs the ui extra ({', '.join(missing)} not found): "
                'run pip install ".[ui]" in a clone of TableVault'
            )
        import uvicorn

        from tablevault.web.app import create_app

        self._socket = _listen(port)
        port, token = self._socket.getsockname()[1], secrets.token_urlsafe(24)
        self.url = f"http://{_LOOPBACK}:{port}/{token}/"
        self._tv = tv
        self._resumed: set[str] = set()
        config = uvicorn.Config(
            create_app(tv, token, self._resumed, read_only=read_only),
            log_level="warning",
            access_log=False,  # each line would hold the token
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        try:
            with self._socket:
                self._server.run([self._socket])
        finally:  # what the page resumed runs in this process, and would go on spending unwatched
            for process_id in self._resumed:
                with suppress(ProcessError):
                    if self._tv.get_process(process_id).status == "running":
                        self._tv.pause_process(process_id)

    def stop(self) -> None:
        """Make `run` return, from another thread."""
        self._server.should_exit = True


def _listen(port: int) -> socket.socket:
    if type(port) is not int or not 0 <= port <= 65535:
        raise ArgumentError(f"port must be a number from 0 to 65535, not {port!r}")
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        code = error.errno or 0
        cause = "is taken" if code == errno.EADDRINUSE else f"cannot be used ({os.strerror(code)})"
        raise ArgumentError(f"port {port} {cause}; choose another, or leave it out for a free one") from None
    # Connections inherit this. Without it, each small response waits for a delayed acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
