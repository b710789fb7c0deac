"""The `register` stage."""

import logging
from dataclasses import asdict

from fairderm import versions
from fairderm.study.selection import select_models
from fairderm.study.study import Study

log = logging.getLogger(__name__)
NO_ELIGIBLE_RUN_MESSAGE = (
    "no run of the grid is eligible. Each is an oracle or a control, predicts a single class, or "
    "has no validation score."
)
NOISECROP_MESSAGE = (
    "registry.noisecrop is true, so the trap grid's run with NoiseCrop is the candidate of %s. "
    "reports/model.html describes the release model, which is another version of it."
)


def run_stage(study: Study) -> None:
    """Select each grid task's run in `study`, and register these runs and the release model."""
    models, without_model = {}, {}
    has_release = study.has_run("release") and "key" in study.read_index("release")
    for name, selection in select_models(study).items():
        if selection:
            models[name] = asdict(selection)
            if selection.noisecrop and has_release:
                log.warning(NOISECROP_MESSAGE, name)
        else:
            log.warning("%s: %s", name, NO_ELIGIBLE_RUN_MESSAGE)
            without_model[name] = NO_ELIGIBLE_RUN_MESSAGE
    study.write_index(
        "register", models=models, without_model=without_model, packaging=versions.PACKAGING
    )
    if study.settings.compute.tracking:
        from fairderm.registry.sync import sync_study

        for name, number in sync_study(study)["versions"].items():
            log.info("The selected model is models:/%s/%d.", name, number)
