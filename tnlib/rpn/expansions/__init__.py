"""The expansions. ``tnlib.rpn`` exports them."""
