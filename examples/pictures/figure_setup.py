"""The figure setup that the plotting scripts in this directory share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


@contextmanager
def create_figure(column_count: int = 1, size: tuple[float, float] = (6.0, 4.2)) -> Iterator[Any]:
    """Yield the axes of a new figure of `size` inches, and save it on exit as a PNG named after the running script.

    The output directory is the first command-line argument, or the working directory if there is none.
    """
    figure = Figure(figsize=size, layout="constrained")
    yield figure.subplots(1, column_count)
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    output_path = output_directory / f"{Path(sys.argv[0]).stem}.png"
    figure.savefig(output_path, dpi=100)
    print(f"saved {output_path}")
