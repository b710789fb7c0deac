"""The version of the data that a study's outputs were computed from."""

from pathlib import Path

from fairderm.storage import compute_hash, read_json
from fairderm.study.study import Study

VERSION_KEY = "data_version"


def get_fingerprint_path(study: Study, section: str, key: str) -> Path:
    """Return the file in which `study` stores the fingerprint of the setting `section.key`."""
    return study.outputs / "inputs" / f"{section}-{key}.json"


def get_data_version(study: Study) -> str:
    """Return the version of the data of the last `dvc repro` in `study`, in hexadecimal.

    If the snapshot holds all of the data, this is its md5 in `data.dvc`, without `.dir`. Otherwise
    it is a hash of the prepared data sets.
    """
    path = get_fingerprint_path(study, "inputs", "images")
    if path.exists() and (version := read_json(path).get(VERSION_KEY)):
        return version
    entries = study.read_index("prepare")["data"] if study.has_run("prepare") else {}
    return compute_hash({name: entry["digest"] for name, entry in entries.items()})
