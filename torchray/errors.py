"""What torchray raises."""


class TorchrayError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class UnsupportedError(TorchrayError):
    """A valid request that torchray cannot serve exactly."""


class FrameError(TorchrayError):
    """A frame was used against the rules of its ownership."""


class PeerError(FrameError):
    """The process at the other end of a channel is gone, or does not answer in time."""


class MountWarning(UserWarning):
    """A sensor seems to be misplaced."""
