"""Which block holds which token. This is bookkeeping on the host; it touches no cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_RELEASED = -1


@dataclass(frozen=True)
class Pages:
    """Where every token lay at one moment."""

    block_size: int
    is_token: Tensor  # [rows, positions]; False is padding
    lengths: Tensor
    block_tables: Tensor

    @property
    def oldest(self) -> Tensor:
        """Each row's first token that has not left the window."""
        return (self.block_tables != _RELEASED).byte().argmax(1) * self.block_size

    def slots(self, positions: int) -> Tensor:
        """The slots of the last `positions`. Negative where nothing is held."""
        is_token = self.is_token[:, self.is_token.shape[1] - positions :]
        index = (self.lengths - is_token.sum(1))[:, None] + is_token.cumsum(1) - 1
        blocks = self.block_tables.gather(1, index.clamp(min=0) // self.block_size).long()
        return (blocks * self.block_size + index % self.block_size).masked_fill(~is_token, -1)


@dataclass(frozen=True)
class Step:
    """What one forward pass asks of each layer that shares a page table, in order."""

    num_blocks: int
    copies: Tensor
    slots: Tensor
    pages: Pages
    survivors: Tensor | None  # the blocks to keep afterwards, which are numbered afresh
    plans: dict[Any, Any] = field(default_factory=dict)  # what those layers work out once


class PageTable:
    """The blocks of each row of a batch, for layers with the same window.

    Padding takes no slot. Rows share blocks until one of them writes, and blocks that have left
    the window go back to the pool.
    """

    step: Step  # the latest

    def __init__(self, block_size: int, window: int | None) -> None:
        self.block_size = block_size
        self.window = window
        self.keep_past = False
        self.clear()

    def clear(self) -> None:
        self.is_token = torch.zeros(0, 0, dtype=torch.bool)
        self._rows: list[list[int]] = []
        self._users: list[int] = []  # for each block, how many rows hold it
        self._free: list[int] = []

    @property
    def positions(self) -> int:
        return self.is_token.shape[1]

    def pages(self) -> Pages:
        width = max([1, *map(len, self._rows)])
        padded = [row + [_RELEASED] * (width - len(row)) for row in self._rows]
        tables = torch.tensor(padded, dtype=torch.int32)
        return Pages(self.block_size, self.is_token, self.is_token.sum(1), tables)

    def append(self, is_token: Tensor) -> None:
        """Find slots for new positions, given as `[rows, new]`, and make that the latest step."""
        if self.positions == 0:
            self.is_token = is_token[:, :0]
            self._rows = [[] for _ in is_token]
        before = self.is_token.sum(1)
        after = before + is_token.sum(1)
        self._slide(before)

        copies = []
        for row, old, new in zip(self._rows, before.tolist(), after.tolist()):
            if new > old and old % self.block_size and self._users[row[-1]] > 1:
                shared, row[-1] = row[-1], self._take()
                self._release(shared)
                copies.append((shared, row[-1]))
            row.extend(self._take() for _ in range(len(row), self._blocks_for(new)))
        self.is_token = torch.cat([self.is_token, is_token], 1)

        pages, num_blocks, count = self.pages(), len(self._users), is_token.shape[1]
        survivors = None
        if self.window is not None and count > self.window + self.block_size:
            self._slide(after)
            survivors = self._renumber()
        pairs = torch.tensor(copies, dtype=torch.int64).view(-1, 2)
        self.step = Step(num_blocks, pairs, pages.slots(count).flatten(), pages, survivors)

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
        """The first block that the position after `length` tokens can see."""
        return 0 if self.window is None else max(length + 1 - self.window, 0) // self.block_size

    def _slide(self, lengths: Tensor) -> None:
        if self.window is None or self.keep_past:
            return
        for row, length in zip(self._rows, lengths.tolist()):
            end = self._first_needed(length)
            while end > 0 and row[end - 1] != _RELEASED:
                end -= 1
                self._release(row[end])
                row[end] = _RELEASED

    def _renumber(self) -> Tensor | None:
        """Drop the free blocks from the pool, and return the old numbers of the others."""
        if not self._free:
            return None
        used = [block for block, users in enumerate(self._users) if users]
        numbers = {old: new for new, old in enumerate(used)} | {_RELEASED: _RELEASED}
        self._rows = [[numbers[block] for block in row] for row in self._rows]
        self._users, self._free = [self._users[block] for block in used], []
        return torch.tensor(used, dtype=torch.int64)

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
