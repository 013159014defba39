"""Scores of a reply against what its row expects. They take text and need no model, so they can serve as rewards.

- `metrics.py`: the built-in scores by name, and which of them fit a row. `functions.py`: the user's own scores.
- `text.py`: exact match, F1, contains and ROUGE-L. `answer_match.py`: the default score of a short answer.
- `choice.py` and `calls.py`: find the chosen option, and the tool calls, in a reply.
- `words.py`: splits text into words, and reads numbers. `terms.py`: keeps the words that carry meaning.
"""
