"""Use a trained model: `longspan infer`, `eval` and `export`."""
