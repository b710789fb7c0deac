"""Split files: Parquet tables with one row per image and one column per run.

Beside a stable split's file, `assignments/` records every part that an image was ever assigned
under each seed and shares, so that neither new data nor a reverted setting moves an image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.data.ledger import append_absent_images, look_up_images
from fairderm.splits.stable import hash_clusters, split_by_hash
from fairderm.storage import compute_hash, write_atomically
from fairderm.study.study import Study

SET_NAMES = ("train", "val", "test")


def get_trap_split_path(study: Study, bias: float) -> Path:
    """Return the path of the split file of the bias factor `bias`."""
    return study.outputs / "split" / f"bias-{bias:g}.parquet"


def get_fairness_split_path(study: Study, task_name: str) -> Path:
    """Return the path of the split file of the fairness task `task_name`."""
    return study.outputs / "fair-split" / f"{task_name}.parquet"


def write_splits(path: Path, image_ids: pd.Series, splits: pd.DataFrame) -> None:
    """Write a split file.

    Args:
        path: The destination.
        image_ids: Each image's id, indexed by store row.
        splits: Each image's set name, with the same index and one column per run number.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    image_ids.to_frame("image").join(splits.add_prefix("run-")).to_parquet(path)


def read_split(path: Path, run: int) -> pd.Series:
    """Read each image's set name in run number `run` from `path`, indexed by store row."""
    return pd.read_parquet(path, columns=[f"run-{run}"])[f"run-{run}"]


def delete_split_files(study: Study, stage: str) -> None:
    """Delete the split files of `stage`, and keep their assignments."""
    for path in (study.outputs / stage).glob("*.parquet"):
        path.unlink()


def assign_locked_test(study: Study, fraction: float) -> pd.Series:
    """Select the locked test set, from `seed` and the names of the images alone.

    New images never move a cluster into it, and a merged cluster is in it only if all its parts
    were. It is nested in the test set at bias 0, unless release 0.1 made that split, or the split
    needed one of its clusters to have every class in every part.

    Args:
        study: A study whose `cluster` stage has run.
        fraction: The expected fraction of the clusters to select.

    Returns:
        A boolean mask, indexed like the table of the main data set.
    """
    clusters = study.load_clusters(MAIN)
    hashes = hash_clusters(clusters["cluster"], clusters["origin"], [study.settings.seed, "test"])
    return pd.Series(hashes < fraction, clusters.index)


@dataclass(frozen=True)
class StableSplit:
    """The splits of bias 0 or of a fairness task, in which known images keep their part."""

    study: Study
    split_path: Path
    data_name: str
    seed: int
    shares: Sequence[float]

    @property
    def assignments_path(self) -> Path:
        """The file with the columns `image`, `content`, and `run-N` for each run number."""
        key = compute_hash(self.data_name, self.seed, [float(share) for share in self.shares])
        return self.split_path.parent / "assignments" / f"{self.split_path.stem}.{key}.parquet"

    def compute_splits(
        self, labels: pd.Series, run_count: int, *, has_fixed_test: bool
    ) -> dict[int, np.ndarray]:
        """Split a cohort once per run.

        Args:
            labels: The class of each of the N images, indexed by store row.
            run_count: The number of runs.
            has_fixed_test: Whether all runs have one test set, which contains the locked one.

        Returns:
            By run number, from 1: `train`, `val` or `test` for each image, of shape (N,).
        """
        clusters = self.study.load_clusters(self.data_name).loc[labels.index]
        assignments = look_up_images(clusters, self._read_assignments())

        def compute_hashes(*salt: object) -> np.ndarray:
            return hash_clusters(clusters["cluster"], clusters["origin"], [self.seed, *salt])

        splits: dict[int, np.ndarray] = {}
        for run in range(1, run_count + 1):
            previous_parts = assignments.get(f"run-{run}", pd.Series(None, labels.index, object))
            test_hashes = compute_hashes("test") if has_fixed_test else compute_hashes("test", run)
            if has_fixed_test and run > 1:
                # A run that is added later must have the test set of the first run.
                is_test = splits[1] == "test"
                previous_parts = previous_parts.mask(previous_parts == "test").mask(is_test, "test")
                test_hashes = np.where(is_test, test_hashes, 1)
            splits[run] = split_by_hash(
                labels=labels,
                clusters=clusters["cluster"],
                test_hashes=test_hashes,
                validation_hashes=compute_hashes("val", run),
                shares=self.shares,
                previous_parts=previous_parts,
            )
        return splits

    def record_assignments(self) -> None:
        """Add the parts in the split file to the assignments."""
        splits, history = pd.read_parquet(self.split_path), self._read_assignments()
        contents = self.study.load_store(self.data_name).table.set_index("image")["content"]
        splits["content"] = splits["image"].map(contents)
        unused_runs = history.columns.difference(splits.columns)
        assignments = splits.join(look_up_images(splits, history)[unused_runs])
        with write_atomically(self.assignments_path, self.study.scratch) as temporary_path:
            append_absent_images(assignments, history).to_parquet(temporary_path, index=False)

    def _read_assignments(self) -> pd.DataFrame:
        if not self.assignments_path.exists():
            return pd.DataFrame(columns=["image", "content"], dtype=str)
        return pd.read_parquet(self.assignments_path)
