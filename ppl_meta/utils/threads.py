"""The process-wide lock that serializes calls to learners.

Pyro's handler stack and PyTorch's generators are global, and a module's parameters are swapped during a call,
so even separate learners share the lock. It does not limit PyTorch's intra-op parallelism.
"""

from threading import RLock

LEARNER_LOCK = RLock()
"""Do not acquire it inside a traced function: CUDA's backward pass may rerun that in another thread."""
