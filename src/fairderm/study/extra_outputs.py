"""Versioning of the runs that commands create outside the pipeline."""

from fairderm.data.study_layout import EXTRA_DVC_FILE
from fairderm.study.dvc_files import track_directory
from fairderm.study.study import Study

EXTRA_DIRECTORY = "outputs/extra"


def track_extra_outputs(study: Study) -> None:
    """Record `outputs/extra` of `study`, if it exists, in `extra.dvc`, so `dvc push` uploads it.

    Raises:
        InputError: DVC fails.
    """
    if (study.root / EXTRA_DIRECTORY).is_dir():
        track_directory(study.root / EXTRA_DVC_FILE, EXTRA_DIRECTORY)
