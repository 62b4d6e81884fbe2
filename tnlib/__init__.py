"""Fast tensor-network models for PyTorch."""
