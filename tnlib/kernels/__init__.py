"""The tensor functions that plans call. They know nothing of nodes, and trust their callers."""
