"""Tag names, the hashes in them and experiment names must match those that release 0.1 stored."""

import shutil
import tarfile
from pathlib import Path

import pytest

from fairderm.registry.migration import migrate_registry
from fairderm.registry.sync import sync_study
from fairderm.study.selection import read_selections
from fairderm.study.study import Study
from fairderm.tracking.store import Tracking

pytestmark = pytest.mark.slow

ARCHIVE = Path(__file__).parents[1] / "scaffold" / "study-format-1.tar.xz"
MODEL_NAME = "fairderm-melanoma"


@pytest.fixture
def format_1_study(tmp_path, run_command, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path / "study")
    run_command("git", "init")
    return Study(tmp_path / "study")


def test_sync_adds_no_run_or_version_to_format_1_store(format_1_study, list_runs):
    def read_store():
        run_tags = {run.info.run_id: run.data.tags for run in list_runs(format_1_study)}
        with Tracking(format_1_study).connect() as tracking:
            versions = tracking.client.search_model_versions()
        return run_tags, {(version.name, version.version) for version in versions}

    expected = read_store()
    result = sync_study(format_1_study)
    assert result["runs"] and result["versions"]
    assert read_store() == expected


def test_migrated_versions_survive_loss_of_store_and_gate_promotions(
    format_1_study, read_registry, run_cli
):
    study = format_1_study
    migrate_registry(study)
    expected = read_registry(study)
    assert expected[MODEL_NAME]["aliases"] == {"candidate": 1, "champion": 1}
    metadata_paths = list(study.root.glob("**/models/*/MLmodel"))
    assert len(metadata_paths) == 4
    assert not [path for path in metadata_paths if "/tmp" in path.read_text()]

    shutil.rmtree(study.root / "mlruns")
    run_cli("sync")
    assert read_registry(study) == expected

    # The champion has no list of training images, so its stored test set is shared.
    record = read_selections(study)[0].record
    result = run_cli("promote", record.folder, "--dry-run", "--json")
    assert (result["before"]["version"], result["after"]["version"]) == (1, 2)
    assert result["gates"][0]["outcome"] == "passed"
    assert f"On {study.load_evaluation(record).get_scores('test')['images']} images" in str(result)
