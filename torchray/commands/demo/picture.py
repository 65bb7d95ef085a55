"""The demo's picture: a column for each lane of terrain, with a robot above what it sees."""

from PIL import Image
from tensordict import TensorDictBase

from torchray.commands.demo.world import LANES
from torchray.pipeline.pipeline import Pipeline
from torchray.scene import Scene
from torchray.viz import colours, render
from torchray.viz.probe import probe
from torchray.viz.sheet import ray_values, reading

WIDTH, SCENE_HEIGHT, READING_HEIGHT, GUTTER = 288, 220, 192, 4


def picture(perception: Pipeline, state: TensorDictBase, scene: Scene) -> Image.Image:
    lanes = min(len(LANES), state.batch_size[0])
    page = Image.new("RGB", (lanes * (WIDTH + GUTTER) - GUTTER, SCENE_HEIGHT + GUTTER + READING_HEIGHT), "white")
    for lane in range(lanes):
        seen, left = probe(perception, state, lane), lane * (WIDTH + GUTTER)
        values = ray_values(seen)
        limits = colours.limits(values)
        page.paste(render.overview(seen, scene, (WIDTH, SCENE_HEIGHT), colours.coloured(values, *limits)), (left, 0))
        page.paste(reading(seen, *limits, (WIDTH, READING_HEIGHT))[0], (left, SCENE_HEIGHT + GUTTER))
    return page
