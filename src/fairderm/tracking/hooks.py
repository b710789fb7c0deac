"""Log runs to MLflow when `compute.tracking` is true. MLflow is imported only in that case."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from fairderm.study.records import Record
from fairderm.study.study import Study


def track_training(study: Study, records: Sequence[Record]) -> AbstractContextManager[None]:
    """Return a context manager that logs the curves of `records` while `study` trains them."""
    untrained = [record for record in records if not (study.root / str(record.folder)).exists()]
    if not (untrained and study.settings.compute.tracking):
        return nullcontext()
    from fairderm.tracking.live import monitor_training

    return monitor_training(study, untrained)


def log_records(study: Study, records: Sequence[Record]) -> None:
    """Create or update the MLflow runs of the finished `records` of `study`."""
    if not (records and study.settings.compute.tracking):
        return
    from fairderm.tracking.mirror import Mirror
    from fairderm.tracking.store import Tracking

    with Tracking(study).connect() as tracking:
        Mirror(tracking, study).log_records(records)
