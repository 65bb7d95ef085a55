"""Runs the PTX that Triton compiles for sm_90 on CPU tensors, by translating it to C. It needs gcc.

It checks each global access for bounds and alignment, catches divergent collectives and hangs, moves approximate
results by a rounding, and counts instructions. It does not model ptxas, races, caches or time.
"""
