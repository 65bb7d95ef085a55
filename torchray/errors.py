"""What torchray raises."""


class TorchrayError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class UnsupportedError(TorchrayError):
    """A valid request that torchray cannot serve exactly."""
