"""The reconciliations. ``tnlib.rpn`` exports them."""
