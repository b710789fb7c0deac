"""Kill and restart the demo at random times, and compare its results with an uninterrupted run's.

Example: python benchmarks/interruptions.py
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
from measure import ENVIRONMENT, create_demo_study, measure_command


def read_results(study_directory):
    """Return the study's report tables, and its number of MLflow runs by status."""
    tables = [
        pd.read_csv(study_directory / "reports" / f"{name}.csv") for name in ("trap", "fairness")
    ]
    with contextlib.closing(sqlite3.connect(study_directory / "mlruns" / "mlflow.db")) as database:
        run_counts = Counter(status for (status,) in database.execute("select status from runs"))
    return tables, run_counts


def read_stage_durations(study_directory):
    """Return each stage's seconds, in execution order, from its index's modification time."""
    end_times = sorted(
        (path.stat().st_mtime, path.parent.name)
        for path in study_directory.glob("outputs/*/index.json")
    )
    return {name: end - start for (start, _), (end, name) in itertools.pairwise(end_times)}


def interrupt_pipeline(study_directory, stage_names, delay_seconds):
    """Run `dvc repro`, and kill it `delay_seconds` after one of `stage_names` starts.

    Returns:
        The name of the stage that was running when it was killed.
    """
    process = subprocess.Popen(
        ["dvc", "repro"],
        cwd=study_directory,
        env=ENVIRONMENT | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    started_stages = (
        line.split("'")[1] for line in process.stdout if line.startswith("Running stage")
    )
    if not (stage := next((name for name in started_stages if name in stage_names), None)):
        sys.exit(f"dvc repro exited before it started any of {stage_names}.")
    time.sleep(delay_seconds)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return [stage, *started_stages][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--unbroken",
        type=Path,
        dest="reference_study",
        help="A demo study that completed in one run. By default, one is created and run.",
    )
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        reference_study = options.reference_study
        interrupted_study = create_demo_study(Path(temporary_directory) / "interrupted")
        if not reference_study:
            reference_study = create_demo_study(Path(temporary_directory) / "reference")
            measure_command("dvc", "repro", cwd=reference_study)
        rng, durations = random.Random(options.seed), read_stage_durations(reference_study)
        stages, killed_stages = list(durations), []
        for stage in sorted(rng.sample(stages, options.kills), key=stages.index):
            # Below the reference duration, so that a faster run is still in this stage.
            delay_seconds = rng.uniform(0, 0.7 * durations[stage])
            later_stages = stages[stages.index(stage) :]
            killed_stages.append(interrupt_pipeline(interrupted_study, later_stages, delay_seconds))
        measure_command("dvc", "repro", cwd=interrupted_study)
        expected_tables, expected_counts = read_results(reference_study)
        actual_tables, actual_counts = read_results(interrupted_study)
    has_same_metrics = all(map(pd.DataFrame.equals, expected_tables, actual_tables))
    results = {
        "killed_in": killed_stages,
        "same_metrics": has_same_metrics,
        "mlflow_runs": expected_counts,
        "mlflow_runs_after_kills": actual_counts,
    }
    print(json.dumps(results))
    sys.exit(not has_same_metrics or expected_counts != actual_counts)


if __name__ == "__main__":
    main()
