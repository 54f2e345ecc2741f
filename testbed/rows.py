"""Datasets and a collator that draw random numbers. Loader workers import this, so it needs only torch."""

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy
import torch

VOCABULARY = 64


def row(number: int) -> dict[str, list[int]]:
    """Its first token is its number."""
    generator = random.Random(number)
    return {"input_ids": [number, *(generator.randrange(VOCABULARY) for _ in range(3 + number % 9))]}


class Rows(torch.utils.data.Dataset[Any]):
    def __init__(self, count: int, kind: str = "list") -> None:
        self.count, self.kind = count, kind

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> dict[str, list[int]]:
        tokens = row(range(self.count)[number])["input_ids"]
        if self.kind == "augmented":
            tokens[1] = random.randrange(VOCABULARY)
        if self.kind == "clock":
            tokens[1:4] = [time.time_ns() // 1000 // VOCABULARY**place % VOCABULARY for place in range(3)]
        return {"input_ids": tokens}


class Stream(torch.utils.data.IterableDataset[Any]):
    def __init__(self, count: int, is_shuffled: bool = False) -> None:
        self.count, self.is_shuffled = count, is_shuffled

    def __iter__(self) -> Iterator[Any]:
        info = torch.utils.data.get_worker_info()
        numbers = list(range(self.count))[info.id :: info.num_workers] if info else list(range(self.count))
        if self.is_shuffled:
            random.shuffle(numbers)
        return map(row, numbers)


class SizedStream(Stream):
    def __len__(self) -> int:
        return self.count


class Collator:
    """It masks tokens as one for a masked language model does, but never the first."""

    def __init__(self, kind: str = "plain") -> None:
        self.kind = kind
        self.generator: torch.Generator | None = None

    def __call__(self, rows: list[Any]) -> dict[str, torch.Tensor]:
        labels = torch.tensor([each["input_ids"] + [0] * (12 - len(each["input_ids"])) for each in rows])
        chance = torch.ones(labels.shape)
        if self.kind == "numpy and python":
            chance = torch.from_numpy(numpy.random.rand(*labels.shape)) + random.random() / 10
        elif self.kind != "plain":
            if self.kind == "own generator" and self.generator is None:
                self.generator = torch.Generator().manual_seed(3)
            chance = torch.rand(labels.shape, generator=self.generator)
        chance[:, 0] = 1
        return {"input_ids": labels.masked_fill(chance < 0.3, 1), "labels": labels}
