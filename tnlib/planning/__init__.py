"""Decides how to run a recorded contraction, from shapes alone. Nothing here imports torch."""
