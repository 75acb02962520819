"""The base classes and building blocks of the learners."""
