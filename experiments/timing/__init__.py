"""The implementation of the benchmark scripts. Unlike the scripts, it imports private modules."""
