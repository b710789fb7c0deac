import shutil
import subprocess
import sys

import pytest

from fairderm.study.study import Study


@pytest.mark.slow
def test_second_command_reports_waiting_then_succeeds(copy_study):
    study = Study(copy_study())
    command = [sys.executable, "-c", "from fairderm.cli.app import main; main()", "stage", "split"]
    shutil.rmtree(study.outputs / "split")
    with study.acquire_lock():
        process = subprocess.Popen(command, cwd=study.root, stderr=subprocess.PIPE, text=True)
        assert "Waiting for another command" in process.stderr.readline()
        assert not study.has_run("split")
    process.communicate()
    assert process.returncode == 0 and study.has_run("split")
