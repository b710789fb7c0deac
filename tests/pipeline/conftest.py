import pytest

from fairderm.config.params import render_params
from fairderm.config.settings import Settings, merge_dicts
from fairderm.storage import hash_file
from fairderm.study.study import Study
from fairderm.training.trainer import Trainer


@pytest.fixture
def trained_epochs(monkeypatch):
    """One `RunSpec` per epoch that this process trains."""
    specs, original_train_epoch = [], Trainer.train_epoch

    def record_epoch(self, *arguments):
        specs.append(self.spec)
        return original_train_epoch(self, *arguments)

    monkeypatch.setattr(Trainer, "train_epoch", record_epoch)
    return specs


@pytest.fixture
def update_settings():
    """Applies nested `changes` to the `params.yaml` in `root`."""

    def write_params(root, **changes):
        settings = Settings(**merge_dicts(Study(root).settings.model_dump(), changes))
        (root / "params.yaml").write_text(render_params(settings), encoding="utf-8")

    return write_params


@pytest.fixture
def hash_results():
    """Hashes the weights and metrics of each scored run of both branches."""

    def compute_hashes(study):
        hashes = {
            (record.task, record.method, record.bias, record.run): (
                hash_file(study.get_run_directory(record) / "weights.safetensors"),
                hash_file(study.get_evaluation_directory(record) / "metrics.json"),
            )
            for stage in ("evaluate", "fair-evaluate")
            for record in study.read_records(stage)
        }
        assert hashes
        return hashes

    return compute_hashes
