"""Independent implementations, written from the equations. The tests and the benchmarks use them."""
