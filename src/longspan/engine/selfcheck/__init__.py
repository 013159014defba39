"""The self-check for model families that the tests do not cover.

Before such a model runs, a tiny copy of it must give the same gradients in tiles as with its stock code.

- `parity.py`: runs the check. Start here.
- `small_copy.py`: finds the smallest config that still runs.
- `sizes.py`, `depth.py`: the rules for shrinking sizes and for dropping layers.
- `tiny_config.py`: builds the small config and its model.
- `grad_diff.py`: measures the difference between two sets of gradients.
- `padding.py`: finds out how the family treats padding before real tokens.
- `images.py`: the same check with images or videos. `small_tower.py` builds its small copy and its random pixels.
"""
