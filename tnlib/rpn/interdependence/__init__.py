"""Interdependence: matrices that mix the rows of a batch, or the columns of a sample."""
