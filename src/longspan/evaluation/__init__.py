"""Running and measuring a model without training it, for `infer`, `eval`, `export` and `verify`.

- `trained.py`: finds a checkpoint and the options that it was trained with.
- `loaded.py`: loads that model onto its devices.
- `prompt.py` and `reply.py`: tokenise a prompt, and generate the reply. `streaming.py` decodes it as it comes.
- `tasks.py`: what `eval` measures. `needle.py` builds its retrieval prompts, `answers.py` scores its replies with
  `longspan.scores`, and `judge.py` has another model grade them.
- `held_out.py`: finds a run's validation rows again.
- `differences.py`: the intervals of a comparison. `documents.py` finds the rows that are not independent.
- `tables.py`, `plots.py` and `report.py`: show the results of `eval`.
- `gradients.py`: the gradients that `verify` compares. `sample_images.py` adds images to its row.
"""
