"""A page on this machine, in which the mount can be moved while its hits follow."""

import contextlib
import html
import sys
import threading
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from torchray import rotations
from torchray.checks import Array
from torchray.commands.view import recipe
from torchray.commands.view.recipe import Call, Recipe
from torchray.commands.view.setting import Setting
from torchray.commands.view.triangles import triangles
from torchray.errors import TorchrayError
from torchray.extras import optional
from torchray.viz import colours, render
from torchray.viz.mount_check import faults, summary
from torchray.viz.probe import Probe, probe
from torchray.viz.sheet import ray_values, reading

HOST = "127.0.0.1"
MAX_POINTS = 50_000


def serve(setting: Setting, calls: Recipe, port: int) -> Recipe:
    """Until Ctrl-C. Returns the recipe with the mount where it was left."""
    # viser greets on standard output, which is kept for the Python.
    with contextlib.redirect_stdout(sys.stderr):
        server = optional("viser").ViserServer(host=HOST, port=port, label="torchray", verbose=False)
        # A page could otherwise ask viser to publish the model through its relay.
        server.request_share_url = lambda *_, **__: None
        try:
            page = Page(server, setting, calls)
            with contextlib.suppress(KeyboardInterrupt):
                print(f"Serving on http://{HOST}:{server.get_port()} until Ctrl-C.", flush=True)
                page.follow()
        finally:
            server.stop()
    return page.calls


class Page:
    """Names from the model reach it only as escaped text: viser's Markdown would run them."""

    def __init__(self, server: Any, setting: Setting, calls: Recipe) -> None:
        self.server, self.setting, self.calls = server, setting, dict(calls)
        self.mount, base_pos, base_quat = _movable(setting, calls["mount"])
        self.moved = threading.Event()
        pos, quat = self.mount.options.get("pos", (0.0, 0.0, 0.0)), self.mount.options.get("quat", (1, 0, 0, 0))
        quat = recipe.rounded(np.divide(quat, np.linalg.norm(quat)))
        self.pose = pos, quat
        seen, gui, scene = self._probe(), server.gui, server.scene

        gui.configure_theme(control_layout="fixed", control_width="large", show_logo=False, show_share_button=False)
        self.position = gui.add_vector3("Position, m", pos, step=0.001)
        self.angles = gui.add_vector3("Roll, pitch, yaw", _rpy_deg(quat), step=0.1, hint="Degrees, as in URDF")
        self.image, self.text = gui.add_image(np.zeros((1, 1, 3), np.uint8), format="png"), gui.add_html("")
        scene.add_frame("/base", show_axes=False, position=base_pos, wxyz=base_quat)
        self.handle = scene.add_transform_controls("/base/mount", scale=0.3, position=pos, wxyz=quat, depth_test=False)
        self.position.on_update(self._typed)
        self.angles.on_update(self._typed)
        self.handle.on_update(self._dragged)
        server.on_client_connect(lambda client: self._look_at(client, seen.frame_pos[0, 0].numpy()))
        self._add_geoms(seen)
        self._show(seen)

    def follow(self) -> None:
        """Casts here and not in viser's threads, so that a drag costs only its latest pose."""
        while True:
            if self.moved.wait(0.2):
                self.moved.clear()
                (pos, quat), before = self.pose, self.calls["mount"]
                options = {"pos": pos, "quat": quat, "convention": self.mount.options.get("convention")}
                self.calls["mount"] = Call(self.mount.function, *self.mount.arguments, **options)
                try:
                    self._show(self._probe())
                except TorchrayError as error:
                    self.calls["mount"], self.text.content = before, _block(str(error), "color: #c2410c")

    def _typed(self, event: Any) -> None:
        # Without a client, the change is our own.
        if event.client is not None and np.isfinite([self.position.value, self.angles.value]).all():
            self.pose = recipe.rounded(self.position.value), recipe.from_rpy_deg(self.angles.value)
            self.handle.position, self.handle.wxyz = self.pose
            self.moved.set()

    def _dragged(self, _: Any) -> None:
        self.pose = recipe.rounded(self.handle.position.round(4)), recipe.rounded(self.handle.wxyz)
        self.position.value, self.angles.value = self.pose[0], _rpy_deg(self.pose[1])
        self.moved.set()

    def _look_at(self, client: Any, sensor: Array) -> None:
        client.camera.position, client.camera.look_at = np.add(sensor, (-1.0, -1.4, 0.8)), sensor

    def _probe(self) -> Probe:
        torch.manual_seed(0)
        return probe(recipe.build(self.calls, self.setting.scene)["sensor"], self.setting.state, 0)

    def _add_geoms(self, seen: Probe) -> None:
        """One mesh for each look."""
        context, data, looks = self.setting.context, self.setting.data, defaultdict(list)
        palette, solid = render.geom_colours(seen, context).int().tolist(), seen.scene.selected.tolist()
        sizes = context.size.numpy()
        for geom in context.selected.nonzero()[:, 0].tolist():
            vertices, faces = triangles(context.kind[geom], sizes[geom], context.surface[geom])
            placed = vertices @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom]
            looks[tuple(palette[geom]), solid[geom]].append((placed, faces))
        for index, ((colour, is_solid), meshes) in enumerate(looks.items()):
            starts = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
            self.server.scene.add_mesh_simple(
                f"/geoms/{index}",
                np.concatenate([vertices for vertices, _ in meshes]),
                np.concatenate([faces + start for (_, faces), start in zip(meshes, starts, strict=False)]),
                color=colour,
                opacity=None if is_solid else render.GHOST,
                flat_shading=True,
                cast_shadow=False,
                receive_shadow=False,
            )

    def _show(self, seen: Probe) -> None:
        values, scene = ray_values(seen), self.server.scene
        limits = colours.limits(values)
        shown = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(values)))[:MAX_POINTS]
        # A little in front of their surfaces, which would hide half of each.
        points = (seen.hits.point[0] + 0.004 * seen.hits.normal[0]).numpy()[shown]
        dots, rays = colours.coloured(values[shown], *limits), torch.stack(render.spread_rays(seen), 1).numpy()
        warnings = [_block(fault, "color: #c2410c; font-weight: 600") for fault in faults(seen)]
        source = recipe.source(self.calls, self.setting.preamble)
        with self.server.atomic():
            scene.add_point_cloud("/hits", points, dots, point_size=0.015, point_shape="circle", precision="float32")
            scene.add_line_segments("/rays", rays, render.RAY)
            pos, quat = seen.frame_pos[0, 0].numpy(), seen.frame_quat[0, 0].numpy()
            scene.add_frame("/sensor", axes_length=0.12, axes_radius=0.004, position=pos, wxyz=quat)
            self.image.image = np.asarray(reading(seen, *limits)[0])
            scale = "The {} runs from {:.3g} m, bright, to {:.3g} m, dark.".format(seen.measure, *limits)
            report = _block(f"{scale}\n{summary(seen)}")
            self.text.content = "".join([*warnings, report, _block(source, "font-family: monospace")])


def _block(text: str, style: str = "") -> str:
    plain = "white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px; margin: 8px 12px"
    return f'<div style="{plain}; {style}">{html.escape(text)}</div>'


def _movable(setting: Setting, mount: Call) -> tuple[Call, Array, Array]:
    """The same mount as one that takes a pose, and the world pose of what that is relative to."""
    model, data, name = setting.model, setting.data, mount.arguments[0]
    if mount.function.endswith("from_site"):
        site = model.site(name)
        turn = rotations.multiply(torch.from_numpy(data.xquat[site.bodyid[0]]), torch.from_numpy(site.quat))
        return mount, data.site_xpos[site.id], turn.numpy()
    if mount.function.endswith("from_camera"):
        camera = model.camera(name)
        name = setting.scene.body_names[camera.bodyid[0]] or int(camera.bodyid[0])
        pos, quat = recipe.rounded(camera.pos), recipe.rounded(camera.quat)
        mount = Call("torchray.Mount", name, pos=pos, quat=quat, convention="opengl")
    body = setting.scene.body_id(name)
    return mount, data.xpos[body], data.xquat[body]


def _rpy_deg(quat: Any) -> tuple[float, ...]:
    """trimesh's default axes are URDF's."""
    return recipe.rounded(np.degrees(optional("trimesh.transformations").euler_from_quaternion(quat)).round(3))
