"""What can become a model version: the release model, or an evaluated run of the grid."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from fairderm import versions
from fairderm.pruning import CONTROL_METHODS
from fairderm.registry.documents import render_run_documents
from fairderm.registry.packaging import save_model
from fairderm.registry.tags import METRIC_TAGS
from fairderm.storage import compute_hash, hash_file, read_json
from fairderm.study import release_files
from fairderm.study.records import Record
from fairderm.study.release_files import CARD_FILE, RELEASE_STAGE
from fairderm.study.selection import Selection, get_model_name, read_selections
from fairderm.study.study import Study
from fairderm.tracking.entries import (
    MetricValues,
    format_run_name,
    get_evaluation_metrics,
    get_view_prefix,
)
lazy from fairderm.inference.predictor import Predictor
lazy from fairderm.study.models import load_predictor

FORMAT_1_PACKAGING = "2f5097af4f953c0b"
"""The packaging version of a `register` index that names none."""


class ModelSource(ABC):
    """A model of `study` that can be registered.

    Attributes:
        name: The registered model's name.
        content: The hash that identifies the version. A change would duplicate existing versions.
        record: The run that the version links to.
        reason: Why it was selected, as a sentence.
        view: `plain` or `noisecrop`.
    """

    def __init__(self, study: Study, record: Record, content: str, reason: str, view: str) -> None:
        self.study, self.record, self.content = study, record, content
        self.name, self.reason, self.view = get_model_name(record.task), reason, view

    @property
    def description(self) -> str:
        """The version's description in MLflow."""
        run_name = format_run_name(self.record, self._is_phantom())
        return f"{run_name}. {self.reason} Not a medical device: read {CARD_FILE}."

    def build_tags(self) -> dict[str, str]:
        """Return the version's method, view and metrics."""
        metrics, prefix = self.read_metrics(), get_view_prefix(self.view)
        tags = {
            "method": self.record.method,
            "branch": self.record.branch,
            "view": self.view,
            "phantom": str(self._is_phantom()).lower(),
        }
        for tag in METRIC_TAGS:
            if (value := metrics.get(prefix + tag)) is not None:
                tags[tag] = f"{value:.4f}"
        return tags

    def _is_phantom(self) -> bool:
        description = read_json(self.study.get_run_directory(self.record) / "run.json")
        return bool(description["notes"].get("phantom"))

    @abstractmethod
    def read_metrics(self) -> MetricValues:
        """Return the model's metrics, named as in its MLflow run."""

    @abstractmethod
    def write_package(self, output_directory: Path) -> None:
        """Create the MLflow model in `output_directory`, with its card."""


class ReleaseSource(ModelSource):
    """The release model of `study`, whose stage wrote `index`."""

    def __init__(self, study: Study, index: dict[str, Any]) -> None:
        record, content = (
            Record(**index["records"][0]),
            compute_hash(index["key"], versions.PACKAGING),
        )
        super().__init__(study, record, content, index["reason"], "plain")
        self.directory = study.outputs / RELEASE_STAGE

    def read_metrics(self) -> MetricValues:
        """Return the metrics on the locked test set."""
        return self.record.metrics

    def write_package(self, output_directory: Path) -> None:
        """Create the MLflow model in `output_directory`, with its card, page and account."""
        names = (CARD_FILE, release_files.PAGE_FILE, release_files.ACCOUNT_FILE)
        documents = {name: (self.directory / name).read_text(encoding="utf-8") for name in names}
        predictor = Predictor(self.directory / release_files.MODEL_DIRECTORY, device="cpu")
        save_model(predictor, documents, output_directory)


class RunSource(ModelSource):
    """The run of `selection` in `study`, identified under the packaging version `packaging`."""

    def __init__(
        self, study: Study, selection: Selection, packaging: str = versions.PACKAGING
    ) -> None:
        record, segmenter_directory = selection.record, study.outputs / "masks" / "model"
        segmenter_paths = segmenter_directory.glob("weights.*") if selection.noisecrop else ()
        segmenter_hashes = [hash_file(path) for path in segmenter_paths]
        content = compute_hash(record.id, record.evaluation, segmenter_hashes, packaging)
        super().__init__(study, record, content, selection.why, selection.view)
        self.selection = selection

    def read_metrics(self) -> MetricValues:
        """Return the metrics of the run's evaluation."""
        return get_evaluation_metrics(self.record, self.study.load_evaluation(self.record))

    def write_package(self, output_directory: Path) -> None:
        """Create the MLflow model in `output_directory`, documented at its own threshold."""
        predictor = load_predictor(self.study, self.record, noisecrop=self.selection.noisecrop)
        documents = render_run_documents(self.study, self.selection, predictor)
        save_model(predictor, documents, output_directory)


def find_release_source(study: Study) -> ReleaseSource | None:
    """Return the release model of `study`, or None if it has none."""
    index = study.read_index(RELEASE_STAGE) if study.has_run(RELEASE_STAGE) else {}
    return ReleaseSource(study, index) if "key" in index else None


def list_selected_sources(study: Study, records: list[Record]) -> list[ModelSource]:
    """Return the models that the pipeline registers. The last of each name is its candidate.

    The trap grid's selection has the release model's name. It is listed only if there is no release
    model, or if `registry.noisecrop` asks for it.

    Args:
        study: The study.
        records: Its current records. A selection that is not among them is stale.
    """
    release = find_release_source(study)
    sources: list[ModelSource] = [release] if release else []
    for selection in read_selections(study):
        record = selection.record
        is_superseded = release and record.branch == "trap" and not selection.noisecrop
        if record in records and record.method not in CONTROL_METHODS and not is_superseded:
            packaging = study.read_index("register").get("packaging", FORMAT_1_PACKAGING)
            sources.append(RunSource(study, selection, packaging))
    return sources
