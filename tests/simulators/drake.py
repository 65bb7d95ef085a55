import copy
import re

import numpy as np
from pydrake.common import MemoryFile
from pydrake.common.eigen_geometry import Quaternion
from pydrake.geometry import Box, Convex, InMemoryMesh
from pydrake.math import RigidTransform
from pydrake.multibody.math import SpatialVelocity
from pydrake.multibody.parsing import Parser
from pydrake.multibody.plant import AddMultibodyPlantSceneGraph
from pydrake.multibody.tree import FixedOffsetFrame
from pydrake.systems.analysis import Simulator
from pydrake.systems.framework import DiagramBuilder

import torchray
from tests import zoo
from tests.helpers import CUBE_FACES, CUBE_VERTICES
from tests.simulators.mujoco import NO_ORIGINS
from torchray.backends import conformance


def rock(mesh):
    text = zoo.obj_text(CUBE_VERTICES * (0.2, 0.3, 0.4), CUBE_FACES)
    return Convex(InMemoryMesh(mesh_file=MemoryFile(text, ".obj", "rock")), {"small": 1, "large": 2}[mesh])


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        builder = DiagramBuilder()
        self.plant, self.graph = AddMultibodyPlantSceneGraph(builder, conformance.TIMESTEP)
        # Drake's parser takes no mesh that is written in the MJCF.
        plain = re.sub(
            r'<asset>.*</asset>|<geom name="rock"[^>]*>|<site[^>]*>|<body name="pillar".*?</body>',
            "",
            world,
            flags=re.DOTALL,
        )
        Parser(self.plant).AddModelsFromString(plain, "xml")
        if plain != world:
            self.plant.RegisterVisualGeometry(
                self.plant.world_body(), RigidTransform([2, -4, 2]), rock("small"), "rock", np.ones(4)
            )
            # Nor does it give a weld a frame that a context can move.
            pillar = self.plant.AddRigidBody("pillar", self.plant.GetBodyByName("probe").model_instance())
            self.plant.RegisterVisualGeometry(pillar, RigidTransform([0.1, 0, 0]), Box(0.2, 1, 2), "shaft", np.ones(4))
            at = FixedOffsetFrame("pillar_at", self.plant.world_frame(), RigidTransform([2, 4, 2]))
            self.plant.WeldFrames(self.plant.AddFrame(at), pillar.body_frame())
        self.plant.Finalize()
        self.diagram = builder.Build()
        self.simulators, self.steps = [Simulator(self.diagram) for _ in range(num_envs)], 0
        self.roots = [simulator.get_mutable_context() for simulator in self.simulators]
        self.backend = torchray.backends.create("drake", plant=self.plant, context=self.roots)

    def step(self):
        self.steps += 1
        for simulator in self.simulators:
            # Halfway to the next update, so that rounding neither adds one nor drops one.
            simulator.AdvanceTo((self.steps - 0.5) * conformance.TIMESTEP)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        context, placed = self.plant.GetMyMutableContextFromRoot(self.roots[env]), self.plant.GetBodyByName(body)
        self.plant.SetFreeBodyPose(context, placed, RigidTransform(Quaternion(np.array(quat, float)), np.array(pos)))
        self.plant.SetFreeBodySpatialVelocity(context, placed, SpatialVelocity([0, 0, spin], [0, 0, 0]))

    def height(self, env, body):
        positions = self.plant.GetPositions(self.plant.GetMyContextFromRoot(self.roots[env]))
        return positions[self.plant.GetBodyByName(body).floating_positions_start() + 6]

    def change(self, env, geom, shape, *pose):
        self.graph.ChangeShape(self.geometry(env), self.plant.get_source_id(), self.id_of(geom), shape, *pose)

    def geometry(self, env):
        return self.graph.GetMyMutableContextFromRoot(self.roots[env])

    def id_of(self, geom):
        inspector = self.graph.model_inspector()
        named = (each for each in inspector.GetAllGeometryIds() if inspector.GetName(each).endswith(geom))
        return next(each for each in named if inspector.GetPerceptionProperties(each) is not None)

    def resize(self, env, geom, size):
        self.change(env, geom, Box(*(2 * np.array(size))))

    def move_body(self, env, body, pos):
        context = self.plant.GetMyMutableContextFromRoot(self.roots[env])
        self.plant.GetFrameByName(f"{body}_at").SetPoseInParentFrame(context, RigidTransform(np.array(pos, float)))

    def swap_mesh(self, env, geom, mesh):
        self.change(env, geom, rock(mesh))

    def move_site(self, env, site, pos):
        raise NotImplementedError("Drake has no sites")

    def copied(self):
        twin = copy.copy(self)
        twin.roots, twin.backend = copy.deepcopy((self.roots, self.backend))
        twin.simulators = [Simulator(self.diagram, root) for root in twin.roots]
        return twin
