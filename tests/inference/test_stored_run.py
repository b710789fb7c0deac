"""Every release must open this format 1 run, and give the same predictions. Never regenerate it.

It was trained on images of random blocks, and its weights are rounded so that it compresses well.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

from fairderm import open_model
from fairderm.vision import speedups


def test_format_1_run_predictions_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(speedups, "uses_bf16", lambda device: False)
    with tarfile.open(Path(__file__).parent / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    images, run_directory = sorted(tmp_path.glob("*.png")), tmp_path / "run"

    default_table = open_model(run_directory).predict(images)
    assert default_table["p_melanoma"].tolist() == pytest.approx(
        [0.0014, 0.2917, 0.4221, 0.8357], abs=2e-3
    )
    shutil.copy(tmp_path / "predictor.json", run_directory)
    saved_table = open_model(run_directory).predict(images)
    assert saved_table["p_melanoma"].tolist() == pytest.approx(
        [0.0091, 0.2512, 0.4108, 0.9244], abs=2e-3
    )
    for table in (default_table, saved_table):
        assert table["prediction"].tolist() == ["benign", "benign", "melanoma", "melanoma"]
    assert len(open_model(run_directory).run.history) == 5
