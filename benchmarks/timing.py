from torchray.bench.timing import *  # noqa: F403
