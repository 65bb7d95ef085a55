"""All that knows an older stored format, and nothing else."""

from torchray.migrations import checkpoints, pickles, pipelines, scenes
from torchray.settings import UPGRADES

UPGRADES.update(
    spec=checkpoints.upgrade_spec,
    checkpoint=checkpoints.upgrade_checkpoint,
    scene=scenes.upgrade_file,
    settings=pipelines.upgrade_settings,
    transform=pipelines.upgrade_transform,
)
checkpoints.install()
pickles.install()
scenes.install()
