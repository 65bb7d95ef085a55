"""All that knows an older stored format, and nothing else."""

from torchray.migrations import checkpoints
from torchray.settings import UPGRADES

UPGRADES.update(spec=checkpoints.upgrade_spec, checkpoint=checkpoints.upgrade_checkpoint)
