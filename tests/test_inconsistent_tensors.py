"""The ops, given geometry that no scene made: an error or a result, never a stray read or a hang."""

import numpy as np
import pytest
import torch

from tests.helpers import data_at, menagerie, rays_from_above, state_from
from torchray import Mesh, Scene, TorchrayError, UnsupportedError
from torchray.commands.demo.robot import rounded_box
from torchray.ops import OUTPUTS
from torchray_kernels import layout

MODEL = menagerie()
SCENE = Scene.from_mujoco(MODEL).with_variables(num_envs=1, geoms=["held5", "tip", "hills"])
NAMES = ("geoms", "surfaces", "static_tree", "moving", "variants")


def arguments(device="cpu", rays=300):
    state, (origins, directions) = state_from([data_at(MODEL, MODEL.qpos0)]), rays_from_above(rays)
    tensors = dict(zip(NAMES, (*SCENE.geometry(), SCENE.variants), strict=True))
    tensors |= {**state, "origins": origins[None], "directions": directions[None]}
    copies = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
    return copies | {"min_distance": 0.0, "max_distance": 20.0, "outputs": " ".join(OUTPUTS)}


def root_node(query):
    link = int(query["geoms"][MODEL.geom("hills").id, layout.GEOM_ROOT])
    return link, query["surfaces"][link >> layout.TAG_BITS :].view(-1)


def loop(query):
    link, node = root_node(query)
    node[layout.NODE_LINKS] = link


def hittable_gap(query):
    root_node(query)[1][layout.NODE_LINKS] = layout.EMPTY


def repeated_slot(query):
    query["static_tree"].view(-1)[layout.NODE_ORDER] = 0


def chain(query):
    """Sound in every way but its depth."""
    node = torch.zeros(layout.NODE_WORDS, dtype=torch.int32)
    node.view(torch.float32)[layout.NODE_HALF : layout.NODE_LINKS] = -layout.HUGE
    node[layout.NODE_ORDER :][:4] = layout.IN_SLOT_ORDER
    nodes, lines = node.repeat(40, 1), layout.NODE_LINES * torch.arange(40)
    nodes[:-1, layout.NODE_LINKS] = lines[1:] << layout.TAG_BITS | layout.NODE
    nodes[:, layout.NODE_PARENT] = (lines - layout.NODE_LINES).clamp(min=-1)
    query["static_tree"] = nodes.view(-1, layout.LINE).to(query["geoms"].device)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (loop, "surfaces is not a tree"),
        (hittable_gap, "empty slot of surfaces"),
        (repeated_slot, "each slot once"),
        (chain, "more than 16 levels"),
        (lambda query: query.update(surfaces=query["surfaces"][:-1]), "surfaces has a link past its end"),
        (lambda query: query.update(static_tree=query["static_tree"][:1]), "static_tree has a link past its end"),
        (lambda query: query.update(geoms=query["geoms"][:3]), "not in the table"),
        (lambda query: query["moving"][:, layout.MOVING_SOURCE].fill_(-9), "a variant that is not given"),
        (lambda query: query["moving"][:, layout.MOVING_END].fill_(0), "ends out of order"),
        (
            lambda query: query["variants"].view(-1)[layout.NODE_LINKS].fill_(99 << 2 | layout.GEOM),
            "variants has a link past",
        ),
        (lambda query: query.update(variants=None), "a variant that is not given"),
        (lambda query: query["variants"][:, 2:, layout.GEOM_ROOT].fill_(2**20 + 1), "link past its end"),
        (lambda query: query["geoms"][:, layout.GEOM_BODY].fill_(-1), "negative"),
        (lambda query: query["geoms"][:, layout.GEOM_POSITION].fill_(-1), "out of range"),
        (lambda query: query.update({key: query[key][:, :2] for key in ("body_pos", "body_quat")}), "5 bodies"),
    ],
)
def test_damage_is_named(kernel, damage, message):
    query = arguments(kernel.device, 5)
    damage(query)
    with pytest.raises(TorchrayError, match=message):
        torch.ops.torchray.cast(**query, kernel_name=kernel.name)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_after_a_good_call_is_noticed(device, mode):
    with mode():
        query = arguments(device)
        torch.ops.torchray.cast(**query)
        loop(query)
        with pytest.raises(TorchrayError, match="not a tree"):
            torch.ops.torchray.cast(**query)


def test_two_scenes_do_not_mix():
    other = Scene.from_arrays([Mesh(*rounded_box((1, 1, 1), 9))]).geometry()
    with pytest.raises(TorchrayError, match="of one scene"):
        torch.ops.torchray.cast(**arguments() | {"surfaces": other.surfaces})


def test_results_may_not_overwrite_the_geometry():
    query = arguments(rays=5) | {"outputs": "geom_id"}
    with pytest.raises(TorchrayError, match="share memory"):
        torch.ops.torchray.cast_into([query["surfaces"][:1, :5]], None, **query)


def test_a_view_that_32_bits_cannot_index_is_refused():
    # The pages are never touched.
    spread = torch.empty(2**31 + 3).as_strided((2, 1, 3), (2**31, 3, 1))
    with pytest.raises(UnsupportedError, match="spans more than"):
        torch.ops.torchray.cast(**arguments() | {"origins": spread})


def test_random_damage_gives_an_error_or_a_result(kernel):
    """With --bounds-checks this also shows that what passes reads nothing out of bounds."""
    rng, refused = np.random.default_rng(0), 0
    trials, rays = (1500, 300) if kernel.name in ("warp", "auto") else (12, 8)
    odd = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 1e18, -1.0], np.float32).view(np.int32)
    sound = arguments(kernel.device, rays)
    for _ in range(trials):
        name = NAMES[rng.integers(len(NAMES))]
        words = sound[name].clone()
        for at in rng.integers(words.numel(), size=rng.integers(1, 6)):
            values = rng.choice(odd), rng.integers(-8, 200), rng.integers(-(2**31), 2**31)
            words.view(-1)[at] = int(values[rng.integers(3)])
        try:
            distance = torch.ops.torchray.cast(**sound | {name: words}, kernel_name=kernel.name)[0]
        except TorchrayError:
            refused += 1
        else:
            assert ((distance >= 0) & (distance <= 20)).all()
    assert 0 < refused < trials
