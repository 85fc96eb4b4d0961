"""The one error type that commands print without a traceback."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO


class AttnixError(Exception):
    """A failure that the user can mend. Its message names the cause and the fix."""

    exit_code = 1


class UsageError(AttnixError):
    """A bad flag or flag value."""

    exit_code = 2


class _ReaderLeft(Exception):
    """The other end of stdout, such as `head`, has read enough."""


class _Output:
    """Stands for stdout, so that its failures can be told from those of other files."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._failures():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._failures():
            self._stream.flush()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes once more as it exits, and would complain again.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise _ReaderLeft from None
            raise AttnixError(f"cannot write to stdout: {error.strerror}") from None


def run_command(command: Callable[[], int]) -> int:
    """Run a command's body and return its exit code, printing an `AttnixError` as one line."""
    try:
        if sys.stdout is None:  # It was closed, and `print` does nothing.
            return command()
        with redirect_stdout(_Output(sys.stdout)) as output:
            try:
                return command()
            finally:
                output.flush()
    except AttnixError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except _ReaderLeft:
        return 141
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
