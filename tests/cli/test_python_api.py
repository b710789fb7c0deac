"""The names that `fairderm` exports, and their examples in docs/python.md."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fairderm

PAGE_TEXT = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_documented_examples_give_documented_results(run_directory, external_dataset):
    shutil.copy(min((external_dataset / "images").iterdir()), "lesion.jpg")
    shutil.copytree(run_directory, "my-model")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE_TEXT, re.DOTALL)), namespace)

    train_correlation, test_correlation = namespace["correlations"]["correlation"]
    assert train_correlation > 0.3
    assert test_correlation < -0.3
    assert namespace["gap"]["value"] == pytest.approx(0.15, abs=0.03)
    assert namespace["gap"]["p_value"] < 0.01
    assert namespace["cropped"].shape == (224, 224, 3)
    assert sum(int((tensor == 0).sum()) for tensor in namespace["pruned"].parameters()) == 180
    assert all(torch.all(tensor) for tensor in namespace["model"].parameters())
    saved_predictor = fairderm.open_model("whole-model")
    assert saved_predictor.predict(["lesion.jpg"]).equals(namespace["predictions"])
    with pytest.raises(fairderm.InputError, match="list of images"):
        namespace["predictor"].predict("lesion.jpg")


@pytest.mark.parametrize("name", fairderm.__all__)
def test_exported_name_is_documented(name):
    assert f"`{name}`" in PAGE_TEXT.replace("fairderm.", "")


@pytest.mark.slow
def test_audit_and_trap_split_do_not_import_torch(run_command):
    script = "from fairderm import audit, trap_split; import sys; print('torch' in sys.modules)"
    assert run_command(sys.executable, "-c", script).stdout == "False\n"
