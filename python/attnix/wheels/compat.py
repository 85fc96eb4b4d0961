"""What we need of `packaging`, taken from the copy inside pip on a bare Python."""

from __future__ import annotations

from typing import TYPE_CHECKING

try:
    from packaging.tags import cpython_tags, parse_tag
    from packaging.utils import parse_wheel_filename
    from packaging.version import Version
except ImportError:
    if not TYPE_CHECKING:
        try:
            from pip._vendor.packaging.tags import cpython_tags, parse_tag
            from pip._vendor.packaging.utils import parse_wheel_filename
            from pip._vendor.packaging.version import Version
        except ImportError:
            message = "this Python has neither packaging nor pip"
            raise ModuleNotFoundError(message, name="packaging") from None

__all__ = ["Version", "cpython_tags", "parse_tag", "parse_wheel_filename"]
