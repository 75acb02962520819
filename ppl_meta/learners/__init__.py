"""Meta-learning methods, each of which combines a model, a guide and an inner loop."""
