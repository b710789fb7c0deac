"""The real `dvc repro`, from `init` to `register`, on a copy of the package that the test edits."""

import re
import shutil

import pytest

from fairderm import open_model
from fairderm.storage import PACKAGE_DIRECTORY
from fairderm.study.study import Study

pytestmark = pytest.mark.slow


def list_executed_stages(result):
    return re.findall(r"Running stage '(.*)'", result.stdout)


def list_run_keys(root):
    records = Study(root).read_records("train") + Study(root).read_records("fair-train")
    return {(record.task, record.method, record.bias): record.key for record in records}


def test_repro_registers_a_model_and_reruns_by_version_only(
    tmp_path, monkeypatch, run_command, configure_tiny_study
):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "site" / "fairderm")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    root = tmp_path / "study"
    run_command("fairderm", "init", root)
    configure_tiny_study(root, trap={"methods": ["adjusted", "erm"]}, compute={"tracking": True})
    monkeypatch.chdir(root)

    first = run_command("dvc", "repro")
    assert list_executed_stages(first)[-1] == "register"
    assert "nanobind" not in first.stderr
    assert (root / "reports" / "index.html").exists()
    assert open_model("models:/fairderm-melanoma@candidate").classes == ["benign", "melanoma"]

    for path in package.rglob("*.py"):
        path.write_text(path.read_text() + "# A comment.\n")
    assert set(list_executed_stages(run_command("dvc", "repro"))) == {"import", "versions"}

    keys, path = list_run_keys(root), package / "versions.py"
    path.write_text(re.sub(r'"adjusted": ".*"', '"adjusted": "next"', path.read_text()))
    assert "prepare" not in list_executed_stages(run_command("dvc", "repro", "train", "fair-train"))
    changed = {run for run, key in list_run_keys(root).items() if key != keys[run]}
    assert changed == {run for run in keys if run[1] == "adjusted"}
