"""The `import` stage, which runs on every `dvc repro`."""

from fairderm.snapshots.hash_cache import open_hash_cache
from fairderm.snapshots.input_hashes import PATH_SECTIONS, hash_input
from fairderm.snapshots.updating import import_changed_sources
from fairderm.study.data_version import get_fingerprint_path
from fairderm.study.study import Study


def run_stage(study: Study) -> None:
    """Update the snapshots of `study` whose originals changed, and hash every input.

    The scans depend on these hashes, because DVC neither follows a symbolic link inside a
    dependency nor knows which images a table lists.
    """
    with open_hash_cache(study) as cache:
        import_changed_sources(study, cache)
        hashes = {
            get_fingerprint_path(study, section, key).name: hash_input(study, section, key, cache)
            for section in PATH_SECTIONS
            for key in getattr(study.settings, section)
        }
    # DVC leaves the output of a removed scan, which a clone would not have.
    for path in study.outputs.glob("inputs/*.json"):
        if path.name not in hashes:
            path.unlink()
    study.write_index("import", inputs=hashes)
