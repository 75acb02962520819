"""Serialization of learners and posteriors, and migrations from earlier formats."""
