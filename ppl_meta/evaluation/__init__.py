"""Evaluation on fixed episodes, confidence intervals, and prediction from files."""
