# The settings of examples/g1_depth.py.
task: Mjlab-Velocity-Rough-Unitree-G1

# One cast of a camera in the head, at 30 Hz under control at 50 Hz. It is a config for torchray.from_config.
perception:
  sensor:
    type: DepthCamera
    # The terrain, and the collision shapes of the robot's own limbs.
    scene: {groups: [0, 3], exclude_bodies: [robot/torso_link]}
    mount: {type: Mount, body: robot/torso_link, pos: [0.06, 0.02, 0.43], rpy_deg: [0, 48, 0]}
    lens: {type: Pinhole.from_fov, width: 32, height: 18, horizontal_deg: 87}
    max_distance: 3.0
    num_envs: 1  # replaced by the task's
    period: 1.6666667
    phase: random
    randomize: {type: Randomization, pos: 0.005, rpy_deg: 1.0}
  stages:
    - type: Branch
      actor:
        - {type: d435}
        - {type: Latency, steps: [1, 3]}
        - {type: Normalize, low: 0.0, high: 3.0}
        - {type: History, frames: 3, stride: 2}
      critic:
        - {type: Normalize, low: 0.0, high: 3.0}

# The real camera: 848 x 480, in uint16 millimetres.
robot: {branch: actor, image: [480, 848], scale: 0.001, fresh: true}

# Changes to the task's settings for rsl_rl.
runner:
  obs_groups:
    actor: [actor, noisy_depth]
    critic: [critic, clean_depth]
  logger: tensorboard
  upload_model: false
