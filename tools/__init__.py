"""Scripts that write pages of the manual."""
