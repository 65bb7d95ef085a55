"""What `torchray demo` runs, and the robot that the benchmarks use when they are given none."""
