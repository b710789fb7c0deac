import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fairderm.errors import InputError
from fairderm.study.cohorts import Cohort, build_label_table
from fairderm.study.conditions import build_trap_condition, find_condition
from fairderm.study.study import Study

VALID_SPLIT = np.array(["train", "train", "val", "val", "test", "test"])


@pytest.fixture
def condition(tmp_path):
    """Bias level 1 of six images with alternating classes, in non-consecutive store rows."""
    (tmp_path / "params.yaml").write_text("inputs: {images: photos}\n")
    table = pd.DataFrame({"image": list("abcdef"), "cluster": range(6)}, index=range(0, 12, 2))
    labels, empty = build_label_table(table, np.arange(6) % 2), table[[]]
    cohort = Cohort("main", ("benign", "melanoma"), labels, empty, empty, empty, {})
    return build_trap_condition(Study(tmp_path), cohort, 1.0)


def test_splits_round_trip_by_run_and_store_row(condition):
    condition.write_splits({1: VALID_SPLIT, 2: VALID_SPLIT[::-1]})
    assert condition.read_split(2).to_dict() == dict(
        zip(range(0, 12, 2), VALID_SPLIT[::-1], strict=True)
    )


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train train val test test test", r"'val' \(bias=1, run=2\).* 1 class.*trap.shares\[1\]"),
        ("train train val val val val", r"'test' .* 0 class.*at least 1.*trap.shares\[2\]"),
    ],
)
def test_write_splits_rejects_set_with_too_few_classes(condition, split, message):
    with pytest.raises(InputError, match=message):
        condition.write_splits({1: VALID_SPLIT, 2: np.array(split.split())})
    assert not condition.split_path.exists()


def test_find_condition_matches_branch_and_level_or_task(condition):
    task = replace(condition, branch="fairness", bias=None, attribute="sex")
    conditions = [task, replace(task, task="other"), condition, replace(condition, bias=0.0)]
    for expected in conditions:
        record = expected.build_record("erm", 1, "key")
        assert find_condition(conditions, record) is expected
        # `fairderm prune` can prune a run by any attribute.
        assert find_condition(conditions, replace(record, attribute="age")) is expected


def test_find_condition_names_removed_bias_level(condition):
    record = replace(condition, bias=0.5).build_record("erm", 1, "key")
    with pytest.raises(InputError, match=r"bias=0\.5"):
        find_condition([condition], record)


@pytest.mark.slow
def test_split_stages_do_not_import_torch():
    code = "from fairderm.pipeline.stages import fair_split, split; import sys"
    process = subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"])
    assert process.returncode == 0
