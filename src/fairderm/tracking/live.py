"""Log training curves during training, by polling the files that the training loop writes."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fairderm.errors import InputError
from fairderm.study.records import Record
from fairderm.study.study import Study
from fairderm.tracking.mirror import Mirror, read_history
from fairderm.tracking.store import Tracking

log = logging.getLogger(__name__)
POLL_INTERVAL_SECONDS = 3.0


class TrainingMonitor:
    """Logs the new epochs of `records` while `study` trains them."""

    def __init__(self, study: Study, records: Sequence[Record]) -> None:
        self.study = study
        self.pending_records = list(records)
        self.mirror = Mirror(Tracking(study), study)
        self.logged_epoch_counts: dict[str, int] = {}
        self.active_run_ids: dict[str, str] = {}

    def poll_records(self) -> None:
        """Log each pending record's new epochs, or its result if it has finished."""
        for record in list(self.pending_records):
            if (self.study.root / str(record.folder)).exists():
                with self.mirror.tracking.connect():
                    self.mirror.log_record(record, self.mirror.find_run(record))
                self.active_run_ids.pop(record.id, None)
                self.pending_records.remove(record)
                continue
            try:
                history = read_history(self.study.get_checkpoint_directory(record.key))
            except FileNotFoundError:
                continue
            if len(history) > self.logged_epoch_counts.get(record.id, 0):
                with self.mirror.tracking.connect():
                    run = self.mirror.log_progress(record, history)
                self.active_run_ids[record.id] = run.info.run_id
                self.logged_epoch_counts[record.id] = len(history)

    def poll_until(self, stop_event: threading.Event) -> None:
        """Poll until `stop_event` is set, then mark unfinished runs as killed."""
        try:
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                self.poll_records()
            if self.active_run_ids:
                self.poll_records()
            for run_id in self.active_run_ids.values():
                with self.mirror.tracking.connect() as tracking:
                    tracking.client.set_terminated(run_id, "KILLED")
        except (InputError, OSError) as error:
            log.warning("Training continues without live curves. %s", error)


@contextmanager
def monitor_training(study: Study, records: Sequence[Record]) -> Iterator[None]:
    """Run a `TrainingMonitor` of `study` and `records` in a thread until the block exits."""
    stop_event, monitor = threading.Event(), TrainingMonitor(study, records)
    thread = threading.Thread(target=monitor.poll_until, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
