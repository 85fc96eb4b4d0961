"""How reading a file or a URL fails."""

from __future__ import annotations

from attnix.errors import AttnixError

MAX_BYTES = 50_000_000


class SourceError(AttnixError):
    """The index or the list of releases cannot be read."""

    exit_code = 3


class StatusError(SourceError):
    """A server answered with an error status. Header names are in lower case."""

    def __init__(self, url: str, status: int, headers: dict[str, str], body: bytes) -> None:
        super().__init__(f"cannot read {url}: the server answered HTTP {status}")
        self.status, self.headers, self.body = status, headers, body

    @property
    def is_transient(self) -> bool:
        return self.status in (500, 502, 503, 504)


def too_large(source: str) -> SourceError:
    return SourceError(f"{source} is over the limit of {MAX_BYTES // 10**6} MB; check the address")
