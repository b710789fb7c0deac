"""The `report` stage."""

import logging

from fairderm.pipeline.report_inputs import collect_results
from fairderm.report.page import write_report
from fairderm.storage import write_atomically
from fairderm.study.release_files import publish_release
from fairderm.study.study import Study

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    """Write the HTML report of `study`, with its tables and figures as separate files."""
    with write_atomically(study.reports, study.scratch) as temporary_directory:
        write_report(collect_results(study), temporary_directory)
        publish_release(study, temporary_directory)
    log.info("Wrote reports/index.html. `fairderm report` opens it.")
