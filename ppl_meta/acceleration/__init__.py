"""Recording the regions of a method, compiling them with Inductor, and capturing a step as a CUDA graph."""
