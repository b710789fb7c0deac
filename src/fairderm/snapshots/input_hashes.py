"""Content hashes of the paths in a study's settings."""

from fairderm.snapshots.hash_cache import HashCache
from fairderm.snapshots.sources import (
    DataSource,
    get_dataset_settings,
    get_reader_options,
    hash_path,
)
from fairderm.study.study import Study

PATH_SECTIONS = ("inputs", "outside", "other_data", "weights")


def hash_input(study: Study, section: str, key: str, cache: HashCache) -> str | None:
    """Hash the file names and contents at a path in `params.yaml`, following symbolic links.

    Args:
        study: The study.
        section: One of `PATH_SECTIONS`.
        key: The key in `section` whose value is the path.
        cache: The study's hash cache.

    Returns:
        A hash that is equal on every machine, or None if there are no files. It is None for
        `inputs.cache`, which affects no result.
    """
    if (section, key) == ("inputs", "cache"):
        return None
    settings = study.settings
    path = study.root / getattr(settings, section)[key]
    for name, setting in get_dataset_settings(settings).items():
        if setting == (section, key):
            source = DataSource(path, get_reader_options(settings.data, name))
            return source.compute_fingerprint(cache)
    return hash_path(path, cache)
