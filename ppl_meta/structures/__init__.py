"""The tensor containers that every package shares."""
