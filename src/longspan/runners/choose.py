"""Tiled or stock."""

from longspan.options.schema import BuildOptions
from longspan.runners.base import Runner
from longspan.runners.stock import StockRunner
from longspan.runners.tiled import TiledRunner


def choose_runner(options: BuildOptions) -> Runner:
    return TiledRunner(options) if options.engine == "tiled" else StockRunner(options)
