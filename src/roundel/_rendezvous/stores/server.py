"""Serves a store from a thread.

A request is one line of JSON: a list of its number, a method of `Table` and the arguments. Its
answer is one line with that number, a space, and the result as JSON.
"""

import asyncio
import contextlib
import json
import socket
import threading
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

_LONGEST_REQUEST = 2**24


class Table:
    """The keys and their values."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._awaited: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def set(self, key: str, value: str) -> None:
        self._values[key] = value
        if arrived := self._awaited.pop(key, None):
            arrived.set()

    async def set_default(self, key: str, value: str) -> None:
        await self.set(key, self._values.get(key, value))

    async def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        await self.set(key, str(total))
        return total

    async def get(self, key: str, wait: float) -> str | None:
        if wait and key not in self._values:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._awaited[key].wait()
        return self._values.get(key)

    async def get_many(self, keys: list[str]) -> list[str]:
        return [self._values[key] for key in keys]


class Server:
    def __init__(self, listener: socket.socket) -> None:
        table = Table()
        methods = [table.set, table.set_default, table.add, table.get, table.get_many]
        self._methods: dict[str, Any] = {method.__name__: method for method in methods}
        self._closed: Future[None] = Future()
        loop = asyncio.SelectorEventLoop()  # Made here, so that the caller sees a failure.
        threading.Thread(None, self._run, "roundel-store", [loop, listener], daemon=True).start()

    def close(self) -> None:
        """Close the port and every connection, without waiting for that."""
        self._closed.set_result(None)

    def _run(self, loop: asyncio.AbstractEventLoop, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._listen(listener))

    async def _listen(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(
            self._answer, sock=listener, limit=_LONGEST_REQUEST, backlog=socket.SOMAXCONN
        )
        await asyncio.wrap_future(self._closed)
        server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one client until it leaves, or sends what is no request."""
        with contextlib.closing(writer), contextlib.suppress(Exception, asyncio.CancelledError):
            async for line in reader:
                number, method, *arguments = json.loads(line)
                result = await self._methods[method](*arguments)
                writer.write(f"{number:d} {json.dumps(result)}\n".encode())
                await writer.drain()
