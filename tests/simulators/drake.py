import numpy as np
from pydrake.common.eigen_geometry import Quaternion
from pydrake.geometry import Box
from pydrake.math import RigidTransform
from pydrake.multibody.math import SpatialVelocity
from pydrake.multibody.parsing import Parser
from pydrake.multibody.plant import AddMultibodyPlantSceneGraph
from pydrake.systems.analysis import Simulator
from pydrake.systems.framework import DiagramBuilder

import torchray
from tests.simulators.mujoco import NO_ORIGINS
from torchray.backends import conformance


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        builder = DiagramBuilder()
        self.plant, self.graph = AddMultibodyPlantSceneGraph(builder, conformance.TIMESTEP)
        Parser(self.plant).AddModelsFromString(conformance.WORLD, "xml")
        self.plant.Finalize()
        diagram = builder.Build()
        self.simulators, self.steps = [Simulator(diagram) for _ in range(num_envs)], 0
        self.roots = [simulator.get_mutable_context() for simulator in self.simulators]
        self.backend = torchray.backends.create(
            "drake", plant=self.plant, context=self.roots, variable_geoms=["block_geom"]
        )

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

    def resize(self, env, geom, size):
        context, inspector = self.graph.GetMyMutableContextFromRoot(self.roots[env]), self.graph.model_inspector()
        for each in inspector.GetAllGeometryIds():
            if inspector.GetName(each).endswith(geom):
                self.graph.ChangeShape(context, self.plant.get_source_id(), each, Box(*(2 * np.array(size))))
