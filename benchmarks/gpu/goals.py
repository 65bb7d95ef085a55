"""What is timed, its goal, and the variants that are tried."""

PIPELINE, TRAINING = "parkour_pipeline", "training_step"
# Seconds a step on an H100, from rates in rays a second where the goal is one.
GOAL_ENVS = 4096
GOALS = {
    "parkour_depth": GOAL_ENVS * 2304 / 5e9,
    TRAINING: None,
    "hfield_depth": GOAL_ENVS * 2304 / 3e9,
    "height_scan": 50e-6,
    "clutter_lidar": GOAL_ENVS * 8192 / 8e9,
    "map_lidar": GOAL_ENVS * 8192 / 3e9,
    "scattered_lidar": GOAL_ENVS * 8192 / 1.5e9,
    "crowd_depth": None,
    "crowd_lidar": None,
    "closeup_depth": None,
    PIPELINE: 1e-3,
}
# Changes to the default plan.
VARIANTS = {
    "patience_2": {"patience": 2},
    "patience_4": {"patience": 4},
    "tile_rows_2": {"tile_rows": 2},
    "sorted": {"order": "sorted"},
    "as_given": {"order": "given"},
    "registers_64": {"registers": 64},
    "registers_96": {"registers": 96},
}
# A variant must save this much to count as a gain.
GAIN = 0.02


def combined(trials: dict[str, dict]) -> dict:
    """The changes of all variants that gained; where they clash, those of the fastest."""
    bar = trials["default"]["seconds"] * (1 - GAIN) if trials.get("default", {}).get("right") else 0
    gains = [trial for trial in trials.values() if trial.get("right") and trial["seconds"] < bar]
    gains.sort(key=lambda trial: -trial["seconds"])
    return {field: value for trial in gains for field, value in trial["changes"].items()}


def verdict(name: str, trials: dict[str, dict], judged: bool) -> dict:
    right = {variant: trial["seconds"] for variant, trial in trials.items() if trial.get("right")}
    met = right["default"] <= GOALS[name] if judged and GOALS[name] and "default" in right else None
    best = min(right, key=right.get, default=None)
    return {"target_seconds": GOALS[name], "met_by_default": met, "best": best, "trials": trials}
