"""Images and videos. The tower runs on one at a time, and each tile gets the features of its own tokens.

    inputs.py    splits a processor's output into single images, and joins them again for the stock model
    call.py      reads the token types and positions that come with the pixels in a call of a prepared model
    layout.py    which tokens of a stream show which visual, and their types and positions
    features.py  runs the tower, divided among the ranks, and holds its features in the store
    whole.py     keeps each image in one tile, for models whose images attend both ways

`hf/vision.py` calls the model's own code, and `tiled/tower.py` joins the tower to the other stages.
"""
