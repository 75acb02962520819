"""The baselines of Sun et al. 2021, with one module per method."""
