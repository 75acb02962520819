"""Distributions that PyTorch and Pyro do not provide."""
