"""What a run will need, and whether it fits. The activations' part comes from the engine's own planner."""
