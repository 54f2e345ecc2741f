"""JPEG files and a dataset over them. Like a user's dataset module, this does not import Ray."""

from pathlib import Path

import numpy
import torch
from PIL import Image


def write_images(folder: Path, count: int) -> list[str]:
    folder.mkdir(parents=True)
    generator = numpy.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(generator.integers(256, size=(60, 80, 3), dtype=numpy.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{index:05d}.jpg", quality=90)
    return sorted(map(str, folder.iterdir()))


class Images(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as image:
            pixels = numpy.array(image.resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index
