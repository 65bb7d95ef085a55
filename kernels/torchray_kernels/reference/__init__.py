"""The twin that the fast kernels are compared with: every ray against every selected shape, in float64 torch.

It reads the trees only to list what they hold. It is slow, and it synchronises with the host.
"""

from torchray_kernels.reference.brute_force import trace
from torchray_kernels.reference.refit import refit_geoms, refit_surface

__all__ = ["refit_geoms", "refit_surface", "trace"]
