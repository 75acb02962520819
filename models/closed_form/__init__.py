"""Closed-form inference for the model of `models/two_covariance.py`, as functions of tensors."""
