"""Wrappers that rescale a posterior's probabilities, or convert them to prediction sets."""
