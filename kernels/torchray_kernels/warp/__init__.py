"""The CPU kernel, in Warp.

Rays are sorted if they come in no order (`sorting`), and cut into packets of 16. A bundle of 16 packets walks the
trees over geoms together (`geoms`), and the top of a mesh's or height field's tree too (`entries`). Where few rays
are left they are queued, and go on one by one, eight boxes or triangles at a time (`surfaces`).
"""

from torchray_kernels.warp.launch import refit_geoms, refit_surface, trace

__all__ = ["refit_geoms", "refit_surface", "trace"]
