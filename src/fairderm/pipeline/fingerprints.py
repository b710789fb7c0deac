"""Fingerprints of a study's input paths. Stages depend on them to rerun when an input changes."""

from pathlib import Path

from fairderm.data.study_layout import DATA_DVC_FILE, SNAPSHOT_DIRECTORY
from fairderm.snapshots.hash_cache import open_hash_cache
from fairderm.snapshots.input_hashes import hash_input
from fairderm.storage import write_json
from fairderm.study.data_version import VERSION_KEY, get_fingerprint_path
from fairderm.study.dvc_files import read_tracked_outputs
from fairderm.study.study import Study


def write_input_fingerprint(study: Study, section: str, key: str) -> None:
    """Write a hash of the names and contents of an input's files.

    The fingerprint of `inputs.images` also holds the data version that `data.dvc` records.

    Args:
        study: The study to write to.
        section: The `params.yaml` section: `inputs`, `outside`, `other_data` or `weights`.
        key: The key in `section` whose value is the path of a file or directory.
    """
    with open_hash_cache(study) as cache:
        content = {"digest": hash_input(study, section, key, cache)}
    if (section, key) == ("inputs", "images") and _is_all_data_versioned(study):
        output = read_tracked_outputs(study.root / DATA_DVC_FILE).get(SNAPSHOT_DIRECTORY, {})
        content[VERSION_KEY] = output.get("md5", "").removesuffix(".dir")
    write_json(get_fingerprint_path(study, section, key), content)


def _is_all_data_versioned(study: Study) -> bool:
    settings = study.settings
    paths = [path for key, path in settings.inputs.items() if key != "cache"]
    paths += [*settings.outside.values(), *settings.other_data.values()]
    return all(Path(path).is_relative_to(SNAPSHOT_DIRECTORY) for path in paths)
