"""Find, load and adapt a model."""
