"""Tiled or stock."""

from longspan.models.runners.base import Runner
from longspan.models.runners.stock import StockRunner
from longspan.models.runners.tiled import TiledRunner
from longspan.options.schema import BuildOptions


def choose_runner(options: BuildOptions) -> Runner:
    return TiledRunner(options) if options.engine == "tiled" else StockRunner(options)
