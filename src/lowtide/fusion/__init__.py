"""A run of small kernels as one kernel, which Inductor compiles. `rewrite.fusion` chooses the runs."""
