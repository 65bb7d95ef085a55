"""Runs jobs side by side, each in its own process, so that a fault or a hang on the GPU costs only that job."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from benchmarks.gpu import ROOT

PASSED, FAILED, UNFINISHED = "passed", "failed", "out of time"
# A job prints this before the JSON of each trial.
TRIAL = "trial: "
NO_TESTS = 5  # pytest's exit status
KEPT_OUTPUT = 4000
# Torch and Inductor would each start a worker for every core in every job.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run_one(arguments: list[str], deadline: float) -> dict:
    """`arguments` are Python's. It is ended at the deadline, and the trials that it has printed by then are kept."""
    start = time.monotonic()
    if start >= deadline:
        return {"status": UNFINISHED, "seconds": 0.0, "trials": {}, "output": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"stdout": log, "stderr": log, "cwd": ROOT, "env": os.environ | ENVIRONMENT}
        try:
            code = subprocess.run([sys.executable, *arguments], timeout=deadline - start, **options).returncode
            status = PASSED if code == 0 or (code == NO_TESTS and "pytest" in arguments) else FAILED
        except subprocess.TimeoutExpired:
            status = UNFINISHED
        log.seek(0)
        lines = log.readlines()
    trials = dict(json.loads(line.removeprefix(TRIAL)) for line in lines if line.startswith(TRIAL) and line[-1] == "\n")
    said = [line for line in lines if not line.startswith(TRIAL)]
    output = "".join(said[-1:] if status == PASSED else said)[-KEPT_OUTPUT:]
    return {"status": status, "seconds": time.monotonic() - start, "trials": trials, "output": output}


def run_all(jobs: dict[str, list[str]], workers: int, deadline: float) -> Iterator[tuple[str, dict]]:
    """They start in order, and are given as they end."""
    pool = ThreadPoolExecutor(workers)
    try:
        names = {pool.submit(run_one, arguments, deadline): name for name, arguments in jobs.items()}
        for future in as_completed(names):
            yield names[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
