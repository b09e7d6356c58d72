"""A gateway's own HTTP server, for a cluster whose Serve proxy is off."""

import asyncio
import contextlib
import fcntl
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import uvicorn
from filelock import FileLock
from ray.serve.config import HTTPOptions
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 30.0  # that a client may leave its buffers full before it is dropped
LINGER_SECONDS = 3.0  # that a leaving gateway keeps idle connections, which may be about to be used
BACKLOG = 4096
UNSENT_BYTES = 128 << 10  # in the system's buffer, which would otherwise take several MB


Port = tuple[socket.socket, IO[str]]  # a socket, and this cluster's claim to it


class Listener:
    def __init__(self, app: ASGIApp, http: HTTPOptions, port: Port) -> None:
        self._socket, self._claim = port
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # A caller could then pass for local.
            server_header=False,
            backlog=BACKLOG,
            root_path=http.root_path,
            timeout_keep_alive=http.keep_alive_timeout_s or 5,
            **http.model_dump(
                include={"ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"}
            ),
        )
        config.load()
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    def close(self) -> None:
        """Leave new connections to the other gateways, and end each open one after an answer."""
        if not self._claim.closed:
            for server in getattr(self._server, "servers", ()):
                server.close()
            self._claim.close()
            for headers in (
                self._server.config.encoded_headers,
                self._server.server_state.default_headers,
            ):
                headers.append((b"connection", b"close"))

    async def drain(self) -> None:
        """Return once every request has been answered."""
        self.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while self._server.server_state.connections:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        self._server.should_exit = True
        await self._serving


def share_port(http: HTTPOptions, cluster_folder: Path) -> Port:
    """Listen beside this cluster's other gateways, but nobody else. Keep the claim open meanwhile.

    The system would let any process of the same user join. So a cluster's first gateway on a node
    insists on a free port, and only then opens it to others.
    """
    host, port = http.host or "0.0.0.0", http.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with FileLock(cluster_folder / "port.lock"):
        claim = (cluster_folder / f"port-{port}").open("a")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            joins = False
        except BlockingIOError:
            joins = True
        try:
            listener = socket.create_server(
                (host, port), family=family, backlog=BACKLOG, reuse_port=joins
            )
        except OSError as error:
            claim.close()
            cause = str(error.strerror).partition(" (")[0]
            raise OSError(f"can't listen on {host} port {port} ({cause})") from None
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        fcntl.flock(claim, fcntl.LOCK_SH)
    return listener, claim


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are Ray's.


class _Connection(HttpToolsProtocol):
    """Cancels the work of a client that has left, and drops one that has stopped reading."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._application, self.app = self.app, self._answer
        self._answering: asyncio.Task[Any] | None = None
        self._stalled: asyncio.TimerHandle | None = None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._answering = task = asyncio.current_task()
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._application(scope, receive, send)
        finally:
            self._answering = None if self._answering is task else self._answering

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stalled:
            self._stalled.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._stalled:
            self._stalled.cancel()
        if self._answering and not self.cycle.response_complete:
            self._answering.cancel()
