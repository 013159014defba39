"""`longspan web-ui`. The page trains nothing itself: it runs the other commands, and shows what they write."""
