"""`longspan verify`: the engine against the stock model, on the user's own weights, device and layout."""
