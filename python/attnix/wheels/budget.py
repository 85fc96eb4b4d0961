"""One deadline and one size limit for a whole request, with its redirects and retries."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPResponse
from typing import Any, TypeVar
from urllib.request import HTTPHandler, HTTPSHandler, Request

from attnix.wheels.source_errors import MAX_BYTES, too_large

T = TypeVar("T")


class Budget:
    """What a request for `url` may still spend."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url = url
        self._deadline = time.monotonic() + seconds
        self._bytes_left = MAX_BYTES

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise too_large(self._url)
        if self.seconds_left <= 0:
            raise TimeoutError

    def run(self, request: Callable[[], T]) -> T:
        """Return what `request` does, or raise `TimeoutError` at the deadline.

        A name lookup cannot be interrupted, hence the thread. A late one ends at its next read.
        """
        results: list[T] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                results.append(request())
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(self.seconds_left)
        if not results:
            raise errors[0] if errors else TimeoutError
        return results[0]


class MeteredHandler(HTTPHandler, HTTPSHandler):
    """Charges a budget for every byte that a server sends, headers and framing included."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._budget = budget

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        def connect(*args: Any, **kwargs: Any) -> HTTPConnection:
            connection = http_class(*args, **kwargs)
            connection.response_class = self._respond
            return connection  # type: ignore[no-any-return]

        return super().do_open(connect, req, **options)

    def _respond(self, *args: Any, **kwargs: Any) -> HTTPResponse:
        response = HTTPResponse(*args, **kwargs)
        response.fp = io.BufferedReader(_Meter(response.fp, self._budget))
        return response


class _Meter(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, budget: Budget) -> None:
        self._stream, self._budget = stream, budget

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto1(buffer)
        self._budget.spend(count)
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()
