"""Reading a folder of Python files, as `import` would find them."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from attnix.errors import AttnixError


def walk(folder: Path, *, hidden: bool, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield all but the folders under `folder`, through links too, in order."""
    if (real := folder.resolve()) in above:
        raise AttnixError(f"{folder} links to a folder that holds it; remove the link")
    for path in sorted(folder.iterdir()):
        if hidden or not path.name.startswith("."):
            yield from walk(path, hidden=hidden, above=(*above, real)) if path.is_dir() else [path]


def imports_by_name(source: bytes, module: str) -> list[int]:
    """Return the lines that import `module` absolutely. The loader gives it another name."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # it may be for a newer Python than the builder's
    lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module or ""]
        else:
            continue
        if module in (name.partition(".")[0] for name in names):
            lines.append(node.lineno)
    return sorted(lines)
