import motrixsim
import numpy as np

import torchray
from tests.simulators.mujoco import NO_ORIGINS
from torchray.backends import conformance

MESHES = ["small", "large"]
FIXED = "a `SceneModel` cannot be changed or copied"


class Engine(conformance.Simulator):
    def __init__(self, num_envs, *, origins=None, world=conformance.WORLD):
        if origins is not None:
            raise NotImplementedError(NO_ORIGINS)
        world = motrixsim.msd.from_str(world)
        for geom in world.hierarchy.geoms:
            if geom.name == "rock":
                variants = motrixsim.msd.GeometryMeshVariantSet()
                variants.name, variants.meshes = "rocks", MESHES
                world.mesh_variant_sets["rocks"], geom.mesh_variant_set = variants, "rocks"
        self.model = world.build()
        self.data = motrixsim.SceneData(self.model, batch=[num_envs])
        self.backend = torchray.backends.create("motrix", model=self.model, data=self.data, world=world)

    def step(self):
        self.model.step(self.data)

    def place(self, env, body, pos, *, quat=(1, 0, 0, 0), spin=0.0):
        placed, dof_pos, dof_vel = self.model.get_body(body), self.data.dof_pos, self.data.dof_vel
        dof_pos[env, placed.get_dof_pos_indices()] = np.r_[pos, np.roll(quat, -1)]
        dof_vel[env, placed.get_dof_vel_indices()] = np.r_[0, 0, 0, 0, 0, spin]
        self.data.set_dof_pos(dof_pos, self.model)
        self.data.set_dof_vel(dof_vel)

    def height(self, env, body):
        return self.data.dof_pos[env, self.model.get_body(body).get_dof_pos_indices()[2]]

    def resize(self, env, geom, size):
        box = self.model.get_geom(geom)
        sizes = box.get_size_override(self.data)
        sizes[env] = size
        box.set_size_override(self.data, sizes)

    def swap_mesh(self, env, geom, mesh):
        rock = self.model.get_geom(geom)
        variants = rock.get_mesh_variant_override(self.data)
        variants[env] = MESHES.index(mesh)
        rock.set_shape_override(self.data, rock.get_shape_override(self.data), variant=variants)

    def move_body(self, *_):
        raise NotImplementedError(FIXED)

    move_site = copied = move_body
