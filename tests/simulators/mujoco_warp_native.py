from tests.simulators import mujoco_warp


class Engine(mujoco_warp.Engine):
    NAME = "mujoco_warp_native"
