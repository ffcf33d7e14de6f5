"""Divides the cases between labs that run side by side."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass
class Shard:
    number: int
    """From 1."""
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        number, count = map(int, text.split("/"))
        if not 1 <= number <= count:
            raise ValueError(text)
        return cls(number, count)

    def files(self, file_of_each_case: list[Path]) -> set[Path]:
        """A file stays whole, since its cases may share a slow set-up."""
        shards: list[Counter[Path]] = [Counter() for _ in range(self.count)]
        for file, cases in Counter(file_of_each_case).most_common():
            min(shards, key=Counter.total)[file] = cases
        return set(shards[self.number - 1])
