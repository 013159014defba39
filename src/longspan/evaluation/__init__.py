"""Running and measuring a model without training it, for `infer`, `eval`, `export` and `verify`.

- `trained.py`: finds a checkpoint and the options that it was trained with.
- `loaded.py`: loads that model onto its devices.
- `prompt.py` and `reply.py`: tokenise a prompt, and generate the reply.
- `tasks.py`: what `eval` measures. `needle.py` builds its retrieval prompts, and `scores.py` scores its answers.
- `held_out.py`: finds a run's validation rows again.
- `results.py`: the tables and plots of `eval`.
- `gradients.py`: the gradients that `verify` compares.
"""
