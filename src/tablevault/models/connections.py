"""The HTTP connections that carry requests to models. aiohttp takes a sixth of the CPU time of the SDKs."""

import asyncio
import io
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

_IDLE_SECONDS = 4.0
"""uvicorn, which serves vLLM and many gateways, closes an idle connection after five."""
_LARGE_BODY = 2**20
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


def connect_seconds(timeout: float) -> float:
    return min(timeout, 10.0)


class Connections:
    """To one server. Each event loop gets connections of its own, which close when that loop ends."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sessions: dict[asyncio.AbstractEventLoop, Any] = {}
        self._closers: list[asyncio.Task[None]] = []

    async def post(self, url: Any, headers: Mapping[str, str], body: bytes) -> tuple[int, Any, bytes]:
        """The reply's status, headers and body. Raises `TimeoutError` if the server stays silent."""
        session = self._sessions.get(asyncio.get_running_loop()) or self._open(url)
        async with asyncio.timeout(self._timeout):
            data = io.BytesIO(body) if len(body) > _LARGE_BODY else body  # which is then sent in pieces
            response = await session.post(url, data=data, headers=headers)
        try:
            content, pieces = response.content, []
            while not content.is_eof():
                async with asyncio.timeout(self._timeout):
                    pieces.append(await content.readany())
            return response.status, response.headers, b"".join([*pieces, content.read_nowait()])
        finally:
            response.release()

    def _open(self, url: Any) -> Any:
        import aiohttp
        import httpx2

        # The SDKs' own certificates: the system's, or those in SSL_CERT_FILE or SSL_CERT_DIR.
        options: dict[str, Any] = {"ssl": httpx2.create_ssl_context(), "socket_factory": _probed_socket}
        options |= {"limit": 0, "keepalive_timeout": _IDLE_SECONDS}
        connector: aiohttp.BaseConnector
        if (proxy := _proxy_for(url)) and proxy.startswith("socks"):
            from aiohttp_socks import ProxyConnector

            connector, proxy = ProxyConnector.from_url(proxy.replace("socks5h:", "socks5:"), **options), None
        else:
            connector = aiohttp.TCPConnector(**options)
        timeout = aiohttp.ClientTimeout(sock_connect=connect_seconds(self._timeout))
        loop = asyncio.get_running_loop()
        session = aiohttp.ClientSession(connector=connector, proxy=proxy, timeout=timeout)
        self._sessions[loop] = session

        async def close_when_cancelled() -> None:
            async with session:
                await loop.create_future()

        self._closers.append(loop.create_task(close_when_cancelled()))
        return session

    def close(self) -> None:
        for closer in self._closers:
            with suppress(RuntimeError):  # its loop has ended, and has cancelled it
                closer.get_loop().call_soon_threadsafe(closer.cancel)


def _probed_socket(address: Any) -> socket.socket:
    """Keep-alive probes stop routers from dropping a connection while a model writes a long answer."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with suppress(AttributeError, OSError):  # each system has some of them
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _proxy_for(url: Any) -> str | None:
    """As the SDKs read HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, or the system's settings."""
    proxies = getproxies()
    for entry in (each.strip() for each in proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ip_address(url.host) in ip_network(entry, strict=False):
                return None
        name = entry.rpartition("://")[2].replace("*.", ".")
        if proxy_bypass_environment(f"{url.host}:{url.port}", {"no": name}):
            return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
