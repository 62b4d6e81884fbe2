"""Functions from a program to an equal one. ``plan.py`` lists them in their order."""
