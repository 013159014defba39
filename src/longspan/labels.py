"""What the data and the engine agree on about labels."""

IGNORE = -100  # the label of a token that is not trained on, as in transformers
