"""Measure the duration and peak private memory of a command.

Example: python benchmarks/measure.py dvc repro
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from ruamel.yaml import YAML

from fairderm.config.params import PARAMS, read_params, render_params
from fairderm.config.settings import Settings, merge_dicts
from fairderm.yaml_files import read_yaml

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def read_private_bytes(process):
    """Return the resident bytes of `process` and its descendants, without file-backed pages."""
    total_bytes = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_info()
            total_bytes += memory.rss - getattr(memory, "shared", 0)
    return total_bytes


def measure_command(*command, cwd=None):
    """Run `command` in `cwd`, and return its `seconds` and peak `megabytes`. Exit if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)), cwd=cwd, env=ENVIRONMENT, stdout=output, stderr=output
        )
        while process.poll() is None:
            peak_bytes = max(peak_bytes, read_private_bytes(process))
            time.sleep(min(0.2, 0.002 + (time.perf_counter() - start) / 50))
        seconds = time.perf_counter() - start
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read()[-3000:]}")
    return {"seconds": round(seconds, 2), "megabytes": peak_bytes // 10**6}


def create_demo_study(directory, image_count=None, **overrides):
    """Create the demo in `directory` with `image_count` phantoms and settings `overrides`."""
    measure_command("fairderm", "init", directory)
    params_path = directory / PARAMS
    settings = Settings(**merge_dicts(read_params(params_path).model_dump(), overrides))
    params_path.write_text(render_params(settings), encoding="utf-8")
    if image_count:
        config_path = directory / "data" / "phantoms.yaml"
        YAML().dump(read_yaml(config_path) | {"count": image_count}, config_path)
    return directory


if __name__ == "__main__":
    print(measure_command(*sys.argv[1:]))
