"""Draws a PDF's pages as images, with their form fields, stamps and signatures."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longspan.dataset.converters.pdf import opened


def count_pages(path: Path) -> int:
    with path.open("rb") as file, opened(file) as document:
        return len(document)


def draw_page(path: Path, index: int, pixels: int) -> NDArray[np.uint8]:
    """Return a page as [height, width, RGB], with nearly `pixels` pixels. A scanner's idea of its size is ignored."""
    with path.open("rb") as file, opened(file) as document:
        width, height = (page := document[index]).get_size()
        scale = math.sqrt(pixels / (width * height)) - 1 / min(width, height)  # PDFium rounds both sides up
        return np.array(page.render(scale, rev_byteorder=True).to_numpy()[..., :3])
