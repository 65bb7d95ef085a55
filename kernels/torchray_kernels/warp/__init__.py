"""The CPU kernel, in Warp.

Packets of 16 rays walk the trees over geoms (`packets`). Rays that reach a mesh or height field
are queued, and walk its tree one by one, eight boxes or triangles at a time (`surfaces`).
"""

from torchray_kernels.warp.launch import trace

__all__ = ["trace"]
