"""Which block holds which token. This is bookkeeping on the host; it touches no cache."""

from __future__ import annotations

from dataclasses import dataclass, fields

import torch
from torch import Tensor

_RELEASED = -1


@dataclass(frozen=True)
class Step:
    """What one forward pass hands to the kernels, in each layer that shares a page table."""

    copies: Tensor  # for copy_blocks, before the store
    slots: Tensor
    block_tables: Tensor
    seq_lens: Tensor

    def to(self, device: torch.device) -> Step:
        return Step(*(getattr(self, field.name).to(device) for field in fields(self)))


class PageTable:
    """The blocks of each row of a batch, for layers with the same window.

    Padding takes no slot. Rows share blocks until one of them writes, and blocks that have left
    the window go back to the pool.
    """

    def __init__(self, block_size: int, window: int | None) -> None:
        self.block_size = block_size
        self.window = window
        self.keep_past = False
        self.clear()

    def clear(self) -> None:
        self.is_token = torch.zeros(0, 0, dtype=torch.bool)  # [rows, positions]; False is padding
        self._rows: list[list[int]] = []
        self._users: list[int] = []  # for each block, how many rows hold it
        self._free: list[int] = []
        self._steps: dict[torch.device, Step] = {}
        self.can_attend = False  # whether `attend` serves the latest step

    @property
    def positions(self) -> int:
        return self.is_token.shape[1]

    @property
    def num_blocks(self) -> int:
        """How many blocks a cache needs to serve the latest step."""
        return len(self._users)

    def step(self, device: torch.device) -> Step:
        if device not in self._steps:
            self._steps[device] = self._steps[torch.device("cpu")].to(device)
        return self._steps[device]

    def append(self, is_token: Tensor) -> None:
        """Find slots for new positions, given as `[rows, new]`, and make that the latest step."""
        if self.positions == 0:
            self.is_token = is_token[:, :0]
            self._rows = [[] for _ in is_token]
        if len(is_token) != len(self._rows):
            raise ValueError(f"the cache holds {len(self._rows)} sequences, got {len(is_token)}")
        before = self.is_token.sum(1)
        after = before + is_token.sum(1)
        if not self.keep_past:
            for row, length in zip(self._rows, before.tolist()):
                self._release_before(row, self._first_needed(length))

        copies = []
        for row, old, new in zip(self._rows, before.tolist(), after.tolist()):
            if new > old and old % self.block_size and self._users[row[-1]] > 1:
                shared, row[-1] = row[-1], self._take()
                self._release(shared)
                copies.append((shared, row[-1]))
            row.extend(self._take() for _ in range(len(row), self._blocks_for(new)))

        width = max(1, *map(len, self._rows))
        padded = [row + [_RELEASED] * (width - len(row)) for row in self._rows]
        tables = torch.tensor(padded, dtype=torch.int32)
        slots = self._slots(tables, before[:, None] + is_token.cumsum(1) - 1, is_token)
        pairs = torch.tensor(copies, dtype=torch.int64).view(-1, 2)
        self.is_token = torch.cat([self.is_token, is_token], 1)
        self._steps = {torch.device("cpu"): Step(pairs, slots.flatten(), tables, after.int())}

    def all_slots(self) -> Tensor:
        """The slot of each position after the latest step. Negative where nothing is held."""
        tables = self.step(torch.device("cpu")).block_tables
        return self._slots(tables, self.is_token.cumsum(1) - 1, self.is_token)

    def visible(self) -> Tensor:
        """The positions that `decode` attends to."""
        if self.window is None:
            return self.is_token
        counts = self.is_token.cumsum(1)
        return self.is_token & (counts > counts[:, -1:] - self.window)

    def implies(self, mask: Tensor | None, new: int) -> bool:
        """Whether a step's mask says no more than its padding, causality and the window do.

        `mask` is `[rows, 1, new, positions]`, or None for causality alone.
        """
        if mask is None:
            return bool(self.visible().all())
        counts = self.is_token.cumsum(1)
        keys, queries = counts[:, None], counts[:, -new:, None]
        kept = (keys <= queries) & self.is_token[:, None] & self.is_token[:, -new:, None]
        if self.window is not None:
            kept &= keys > queries - self.window
        return torch.equal(kept, mask[:, 0].expand_as(kept))

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row that repeats shares its blocks."""
        self.is_token = self.is_token[rows]
        old, self._rows = self._rows, [list(self._rows[row]) for row in rows]
        for row in self._rows:
            for block in row:
                if block != _RELEASED:
                    self._users[block] += 1
        for row in old:
            for block in row:
                self._release(block)

    def can_truncate(self, positions: int) -> bool:
        lengths = self.is_token[:, :positions].sum(1).tolist()
        return not any(
            _RELEASED in row[self._first_needed(length) : self._blocks_for(length)]
            for row, length in zip(self._rows, lengths)
        )

    def truncate(self, positions: int) -> None:
        self.is_token = self.is_token[:, :positions]
        for row, length in zip(self._rows, self.is_token.sum(1).tolist()):
            while len(row) > self._blocks_for(length):
                self._release(row.pop())

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _first_needed(self, length: int) -> int:
        """The first block that the token after `length` others can see."""
        return 0 if self.window is None else max(length + 1 - self.window, 0) // self.block_size

    def _slots(self, tables: Tensor, index: Tensor, is_token: Tensor) -> Tensor:
        blocks = tables.gather(1, index.clamp(min=0) // self.block_size).long()
        return (blocks * self.block_size + index % self.block_size).masked_fill(~is_token, -1)

    def _take(self) -> int:
        if not self._free:
            self._free.append(len(self._users))
            self._users.append(0)
        block = self._free.pop()
        self._users[block] = 1
        return block

    def _release(self, block: int) -> None:
        if block != _RELEASED:
            self._users[block] -= 1
            if self._users[block] == 0:
                self._free.append(block)

    def _release_before(self, row: list[int], end: int) -> None:
        while end > 0 and row[end - 1] != _RELEASED:
            end -= 1
            self._release(row[end])
            row[end] = _RELEASED
