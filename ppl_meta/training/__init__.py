"""Meta-training: the loop, the update step, the optimizer and checkpoints."""
