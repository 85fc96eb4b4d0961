"""[general.entry-points]: the plugins that a wheel declares."""

from __future__ import annotations

import re

from attnix.build.table import Table

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


def read_entry_points(groups: Table, module: str) -> dict[str, dict[str, str]]:
    """Return each group's names and the objects in `module` that they stand for."""
    points = {}
    for name in groups.values:
        if name in ("console_scripts", "gui_scripts"):
            raise groups.error(f"has {name!r}; a kernel's wheel declares plugins, not programs")
        if not re.fullmatch(r"\w+([.-]\w+)*", name):
            raise groups.error(f'has the group {name!r}; name it like "tool.plugins"')
        group = groups.table(name)
        points[name] = {key: _target(group, key, module) for key in group.values}
    return points


def _target(group: Table, key: str, module: str) -> str:
    if isinstance(group.values[key], dict):
        raise group.error(f"has a table {key!r}; put a name with dots in quotes")
    if not re.fullmatch(r"\w[\w.-]*", key):
        raise group.error(f"has the name {key!r}; use letters, digits, dots and dashes")
    target = re.sub(r" *: *", ":", group.get(key, str, "").strip())
    if not re.fullmatch(rf"{module}(\.{_DOTTED})?(:{_DOTTED})?", target):
        raise group.error(f'{key} must be like "{module}.module:function", got {target!r}')
    return target
