"""Turns a recorded program into a plan, from shapes alone. Nothing here imports torch."""
