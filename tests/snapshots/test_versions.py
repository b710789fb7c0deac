"""Versions of a study's data, through the real git and dvc."""

import re
import shutil

import pandas as pd
import pytest

from fairderm.study.data_version import get_data_version
from fairderm.study.extra_outputs import track_extra_outputs
from fairderm.study.study import Study

pytestmark = pytest.mark.slow


@pytest.fixture
def commit_and_push(run_command):
    def publish_version(tag):
        run_command("git", "add", ".")
        run_command("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", tag)
        run_command("git", "tag", tag)
        run_command("dvc", "push", "--run-cache")

    return publish_version


def list_executed_stages(result):
    return sorted(re.findall(r"Running stage '(.*)'", result.stdout))


def test_clone_restores_either_version_and_remote_has_no_identifier(
    add_photos, create_study, run_command, commit_and_push, tmp_path, monkeypatch
):
    photos, remote = add_photos(20), tmp_path / "remote"
    root = create_study(photos).root
    run_command("dvc", "remote", "add", "--default", "team", remote)
    versions, indexes = {}, {}
    for tag, count in (("v1", 0), ("v2", 1)):
        if count:
            add_photos(count)
            (root / "outputs/extra").mkdir()
            (root / "outputs/extra/index.json").write_text("{}")
            track_extra_outputs(Study(root))
        run_command("dvc", "repro", "prepare")
        versions[tag], indexes[tag] = (
            get_data_version(Study(root)),
            Study(root).read_index("prepare"),
        )
        assert f"md5: {versions[tag]}.dir" in (root / "data.dvc").read_text()
        commit_and_push(tag)
    assert versions["v1"] != versions["v2"]

    run_command("git", "checkout", "v1")
    run_command("dvc", "checkout", "--allow-missing")
    assert list_executed_stages(run_command("dvc", "repro", "prepare")) == ["import", "versions"]
    assert run_command("git", "status", "--porcelain").stdout == ""

    contents = [path.read_bytes() for path in remote.rglob("*") if path.is_file()]
    tables = [
        path for path in remote.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"PAR1"
    ]
    assert len(tables) >= 2
    contents += [
        f"{(table := pd.read_parquet(path)).attrs}{table.to_csv()}".encode() for path in tables
    ]
    git_objects = run_command("git", "cat-file", "--batch-all-objects", "--batch", errors="replace")
    for content in (*contents, git_objects.stdout.encode()):
        assert b"planted" not in content.lower()
        assert str(photos).encode() not in content
    git_files = run_command("git", "log", "--all", "--name-only", "--format=").stdout.split()
    assert not [name for name in git_files if re.search(r"\.(jpg|png|dcm|csv)$", name)]

    shutil.rmtree(photos)
    clone = tmp_path / "clone"
    run_command("git", "clone", root, clone)
    monkeypatch.chdir(clone)
    for tag, image_count in (("v1", 20), ("v2", 21)):
        run_command("git", "checkout", tag)
        run_command("dvc", "pull", "--allow-missing")
        assert get_data_version(Study(clone)) == versions[tag]
        shutil.rmtree(clone / "outputs/prepare")
        result = run_command("dvc", "repro", "--no-run-cache", "prepare")
        assert list_executed_stages(result) == ["import", "prepare", "versions"]
        assert Study(clone).read_index("prepare") == indexes[tag]
        assert len(Study(clone).load_store("main").table) == image_count
    assert (clone / "outputs/extra/index.json").exists()


def test_experiment_reruns_on_changed_outside_images_and_commits_none(
    add_photos, create_study, run_command, tmp_path
):
    photos = add_photos(4)
    (tmp_path / "study").mkdir()
    photos = photos.move_into(tmp_path / "study")
    root = create_study(photos / "labels.csv", "--no-copy").root
    run_command("dvc", "repro", "prepare")
    index = Study(root).read_index("prepare")
    (photos / "img003.jpg").copy(photos / "img000.jpg")
    run_command("dvc", "exp", "run", "prepare")
    assert Study(root).read_index("prepare") != index
    git_files = run_command("git", "log", "--all", "--name-only", "--format=").stdout.split()
    assert "dvc.lock" in git_files
    assert not [name for name in git_files if name.startswith("photos")]
