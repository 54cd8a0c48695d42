"""Checks of a convolution against a float64 reference, and Hypothesis strategies that feed them."""
