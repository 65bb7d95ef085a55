"""What a caster and a frame promise, whoever implements them. Nothing here imports Warp, Triton or MuJoCo."""

from torchray.contract.capabilities import CAPABILITIES, Capabilities, Capability, Support
from torchray.contract.protocols import Caster, Frame, Producer

__all__ = ["CAPABILITIES", "Capabilities", "Capability", "Caster", "Frame", "Producer", "Support"]
