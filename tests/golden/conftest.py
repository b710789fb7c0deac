import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fairderm.vision import speedups

GOLDEN_FILE = Path(__file__).with_name("golden.json")
RECORD_COMMAND = "uv run pytest tests/golden --record-golden"


@pytest.fixture(autouse=True)
def fp32_only(monkeypatch):
    """The recorded values must hold on processors with and without bf16."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert speedups.get_compute_dtype(torch.device("cpu")) == torch.float32


@pytest.fixture
def check_golden(request):
    """Compare a computation's result with the one recorded for its version."""

    def check_result(name, version, values, tolerance=2e-4):
        values = np.concatenate([np.ravel(value) for value in values]).astype(float)
        records = json.loads(GOLDEN_FILE.read_text()) if GOLDEN_FILE.exists() else {}
        if records.get(name, {}).get("version") != version:
            assert request.config.getoption("--record-golden"), (
                f"Version {version!r} of {name} has no recorded result. Run `{RECORD_COMMAND}`."
            )
            records[name] = {"version": version, "values": values.round(7).tolist()}
            lines = (f" {json.dumps(key)}: {json.dumps(records[key])}" for key in sorted(records))
            GOLDEN_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        assert values.tolist() == pytest.approx(records[name]["values"], abs=tolerance), (
            f"The result of {name} changed. Change its constant in src/fairderm/versions.py, "
            f"then run `{RECORD_COMMAND}`."
        )

    return check_result
