"""Speed and memory of longspan beside its peers. Run `python -m benchmarks.run` or `benchmarks.ranks`."""
