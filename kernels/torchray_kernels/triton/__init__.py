"""The CUDA kernel, in Triton.

A program is one warp with a ray in each lane. The warp walks the trees over geoms as a packet, so that its branches
are uniform (`geoms`, `packets`). It queues the meshes and height fields that it meets, and then each lane goes its own
way through them (`surfaces`, `lanes`). Vectors are tuples of three tensors.
"""

from torchray_kernels.triton.launch import INTERPRETED, refit_geoms, refit_surface, trace

__all__ = ["INTERPRETED", "refit_geoms", "refit_surface", "trace"]
