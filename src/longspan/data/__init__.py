"""From files to rows of tokens and labels, and from rows to the batches of each step."""
