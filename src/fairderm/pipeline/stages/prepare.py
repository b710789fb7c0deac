"""The `prepare` stage."""

import shutil
from typing import Any

from fairderm.config.settings import MAIN
from fairderm.config.used_columns import list_used_columns
from fairderm.data.image_cache import ImageCache
from fairderm.data.prepare import prepare_dataset
from fairderm.data.store import Store
from fairderm.study.cohorts import check_diagnoses
from fairderm.study.study import Study


def run_stage(study: Study) -> None:
    """Write each data set of `study` as a store, decoding only the images that are not cached."""
    settings, checkpoint_directory = study.settings, study.scratch / "decoded"
    if any("decoding" not in store.meta for store in study.find_stores().values()):
        # Outputs of format 1 may be pulled after `fairderm upgrade`. The module imports torch.
        from fairderm.pipeline.migration import migrate_outputs

        migrate_outputs(study)
    cache = ImageCache(settings.data.size, checkpoint_directory)
    for cache_study in study.list_cache_studies():
        for store in cache_study.find_stores().values():
            cache.add_store(store)

    def prepare_store(name: str, path: str, **options: Any) -> Store:
        return prepare_dataset(
            study.root / path,
            study.get_store_directory(name),
            size=settings.data.size,
            attributes=settings.artifacts.names,
            encoding=settings.data.encoding,
            skip_bad=settings.data.skip_bad_images,
            keep_columns=list_used_columns(settings),
            pseudonym_key=settings.data.pseudonym_key,
            cache=cache,
            scratch_directory=study.scratch,
            **options,
        )

    stores = {
        MAIN: prepare_store(
            MAIN,
            settings.inputs["images"],
            masks=study.get_input_path("masks"),
            artifacts=study.get_input_path("artifacts"),
            columns=settings.data.columns,
        )
    }
    if settings.trap.enabled:
        check_diagnoses(study)
    external_labels = settings.task.positive + settings.task.outside_negative
    for name, path in settings.outside.items():
        stores[name] = prepare_store(name, path, labels=external_labels, exclude=stores[MAIN])
    for name, path in settings.other_data.items():
        stores[name] = prepare_store(name, path)

    entries = {
        name: {
            "digest": store.meta["digest"],
            "size": settings.data.size,
            "pixels": store.compute_pixels_key(),
        }
        for name, store in stores.items()
    }
    study.write_index("prepare", data=entries)
    for directory in study.outputs.glob("prepare/*/"):
        if directory.name not in stores:
            shutil.rmtree(directory)
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
