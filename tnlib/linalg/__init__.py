"""Factorizations and canonical forms, as functions of tensors."""
