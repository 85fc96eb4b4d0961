"""The one grammar of arch lists. It imports nothing of attnix, so Nix can run it alone."""

from __future__ import annotations

import re


def split_archs(text: str) -> tuple[str, ...]:
    """Return each word of a list once, in one spelling and order. Callers check the words.

    >>> split_archs(" 12.0A+ptx, 9.0;9.0")
    ('9.0', '12.0a+PTX')
    """
    words = {word.lower().replace("+ptx", "+PTX") for word in re.split(r"[\s,;]+", text) if word}
    return tuple(sorted(words, key=lambda arch: (len(re.findall(r"\d", arch)), arch)))
