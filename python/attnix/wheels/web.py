"""HTTP requests that end in bounded time and space. Proxy variables are honoured."""

from __future__ import annotations

import ssl
import time
import zlib
from email.message import Message
from http.client import HTTPException, HTTPMessage, HTTPResponse, IncompleteRead
from typing import IO
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from attnix import __version__
from attnix.wheels.budget import Budget, MeteredHandler
from attnix.wheels.source_errors import MAX_BYTES, SourceError, StatusError, too_large

# A server that trickles bytes never trips the socket's timeout.
_TIMEOUTS_PER_REQUEST = 10
_FAILURES = (OSError, HTTPException, ValueError, OverflowError, zlib.error)
_RETRY_PAUSES = (1.0, 3.0)

_Reply = tuple[bytes, str, dict[str, str]]


class _Redirects(HTTPRedirectHandler):
    """Keeps the method, and never leaves HTTPS for something weaker."""

    def redirect_request(
        self, req: Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> Request | None:
        if urlsplit(newurl).scheme not in ("https", req.type):
            raise URLError(f"it redirects to {newurl!a}, which is not HTTPS")
        # Python 3.10 does not know 308, which for GET and HEAD means the same as 307.
        request = super().redirect_request(req, fp, min(code, 307), msg, headers, newurl)
        if request:
            request.method = req.get_method()
        fp.close()  # Or urllib would read the body, however long it is.
        return request

    http_error_308 = HTTPRedirectHandler.http_error_307


def get(url: str, timeout: float, authorization: str | None) -> _Reply:
    """GET, and again after a passing failure. Return the body, the last URL and the headers."""
    budget = Budget(url, _TIMEOUTS_PER_REQUEST * timeout)

    def attempt() -> _Reply:
        try:
            with _open(url, "GET", timeout, authorization, budget) as response:
                return _read_body(response, url), response.url, _headers(response.headers)
        except HTTPError as error:
            raise StatusError(url, error.code, _headers(error.headers), _excerpt(error)) from None

    try:
        for pause in _RETRY_PAUSES:
            try:
                return budget.run(attempt)
            except (StatusError, *_FAILURES) as error:
                if not _is_transient(error) or pause >= budget.seconds_left:
                    raise
            time.sleep(pause)
        return budget.run(attempt)
    except _FAILURES as error:
        raise SourceError(f"cannot read {url}: {_explain(error, timeout)}") from None


def is_absent(url: str, timeout: float) -> bool:
    """Whether the server says that there is no such file. No answer is not a no."""
    budget = Budget(url, _TIMEOUTS_PER_REQUEST * timeout)
    try:
        budget.run(lambda: _open(url, "HEAD", timeout, None, budget).close())
    except HTTPError as error:
        error.close()
        return error.code in (404, 410)
    except (SourceError, *_FAILURES):
        pass
    return False


def _open(
    url: str, method: str, timeout: float, authorization: str | None, budget: Budget
) -> HTTPResponse:
    headers = {"User-Agent": f"attnix/{__version__}", "Accept-Encoding": "gzip"}
    request = Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers=headers, method=method)
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    opener = build_opener(_Redirects, MeteredHandler(budget))
    response: HTTPResponse = opener.open(request, timeout=timeout)
    return response


def _is_transient(error: Exception) -> bool:
    if isinstance(error, StatusError):
        return error.is_transient
    cause = error.reason if isinstance(error, URLError) else error
    return isinstance(cause, (ConnectionResetError, IncompleteRead))


def _read_body(response: HTTPResponse, url: str) -> bytes:
    if (response.length or 0) > MAX_BYTES:
        raise too_large(url)
    body = bytearray()
    while chunk := response.read1(1 << 18):
        body += chunk
    if response.length:
        raise IncompleteRead(b"")
    if response.headers.get("Content-Encoding", "").lower() != "gzip":
        return bytes(body)
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    data = inflater.decompress(body, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large(url)
    if not inflater.eof:
        raise IncompleteRead(b"")
    return data


def _headers(message: Message) -> dict[str, str]:
    return {name.lower(): ", ".join(message.get_all(name, [])) for name in message}


def _excerpt(error: HTTPError) -> bytes:
    try:
        with error:
            data = error.read(4096)
        if error.headers.get("Content-Encoding", "").lower() == "gzip":
            return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, 4096)
    except _FAILURES:
        return b""
    return data


def _explain(error: Exception, timeout: float) -> str:
    cause = error.reason if isinstance(error, URLError) else error
    if isinstance(cause, TimeoutError):
        return f"timed out; try again, or raise --timeout (now {timeout:g} s)"
    if isinstance(cause, IncompleteRead):
        return "the download was cut off; try again"
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({cause.verify_message}); "
            "set SSL_CERT_FILE to your network's CA bundle"
        )
    if isinstance(cause, OSError):
        return (
            f"{cause.strerror or cause}; check the network and HTTPS_PROXY, "
            "or pass a saved copy of the file"
        )
    return str(cause).encode("unicode_escape").decode()[:200]
