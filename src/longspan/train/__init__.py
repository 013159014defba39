"""`longspan sft`: the loop, and what it writes and shows."""
