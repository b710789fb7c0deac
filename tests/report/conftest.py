import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from fairderm.evaluation.results import Evaluation
from fairderm.metrics.group_audit import compute_audit
from fairderm.report.page import write_report
from fairderm.report.results import (
    ArtifactSamples,
    DatasetSummary,
    Explanations,
    MethodSaliency,
    Results,
    SampleImage,
    ScoredRun,
    SelectedModel,
)
from fairderm.storage import to_jsonable

# Names with characters that are special in HTML, spreadsheets, mathtext and LaTeX.
SPECIAL_NAMES = ["<b>x</b>", "=1+1", "$x$", "a_b&c"]


class ResultsFactory:
    """Builds the report's inputs, in the formats that the stages store."""

    special_names = SPECIAL_NAMES

    @staticmethod
    @cache
    def build_audit(
        error_rates=(0.1, 0.1), groups=("female", "male"), class_count=2, one_class=False
    ):
        """Audit predictions for 400 images per group, with each group's error rate."""
        labels = np.tile(np.arange(400) % class_count, len(groups))
        is_error = np.concatenate([np.arange(400) < 400 * rate for rate in error_rates])
        predictions = np.zeros_like(labels) if one_class else (labels + is_error) % class_count
        table = pd.DataFrame({"label": labels, "prediction": predictions}).astype(str)
        result = compute_audit(
            table.assign(cluster=table.index),
            pd.Series(np.repeat(groups, 400)),
            positive="1" if class_count == 2 else None,
            draws=99,
        )
        return to_jsonable(result.to_dict()) | {"set": "test", "view": "plain", "attribute": "sex"}

    def build_trap_run(
        self, method, bias, run, test_auc, val_auc=0.9, external_aucs=(), influence=(), **overrides
    ):
        scores = [
            {"set": name, "view": view, "images": 100, "auc": auc, "calibration_error": 0.05}
            | {"auc_low": auc and auc - 0.03, "auc_high": auc and auc + 0.03}
            | {"sensitivity": 0.8, "specificity": 0.7}
            | ({} if auc else {"undefined": "These images are all of one class."})
            | overrides
            for view in ("plain", "noisecrop")
            for name, auc in {"val": val_auc, "test": test_auc, **dict(external_aucs)}.items()
        ]
        intervals = {
            name: {"low": value - 0.05, "high": value + 0.05, "images": 6 if name == "rare" else 50}
            for name, value in dict(influence).items()
        }
        evaluation = Evaluation(scores, [self.build_audit()], {}, dict(influence), intervals)
        return ScoredRun("melanoma", method, run, f"runs/{method}-{bias}-{run}", evaluation, bias)

    def build_fairness_run(
        self, method, run=1, pruning=(), eopp1_change=None, f1_change=0.0, **audit_options
    ):
        """Build a run. `eopp1_change` is the value, low and high of its difference from `erm`."""
        difference = {}
        if eopp1_change:
            estimate = dict(zip(("value", "low", "high"), eopp1_change, strict=True))
            difference = {"eopp1": estimate, "f1": dict.fromkeys(estimate, f1_change)}
        evaluation = Evaluation(audits=[self.build_audit(**audit_options)])
        return ScoredRun(
            "task",
            method,
            run,
            "runs/x",
            evaluation,
            None,
            "sex",
            dict(pruning),
            difference,
            difference,
        )

    @staticmethod
    def build_pruning(selected_ratio):
        trials = [
            {"pr": ratio, "beta": 0.5, "allowed": ratio < 0.3, "f1": 0.8, "eopp1": ratio}
            for ratio in (0.01, 0.2, 0.4)
        ]
        selected = {"pr": selected_ratio, "beta": 0.5 * bool(selected_ratio)}
        return selected | {"trials": trials, "unpruned": {"f1": 0.82, "eopp1": 0.3}}

    @staticmethod
    def build_results(name="clinic", phantom=False, classes=("other", "melanoma"), **fields):
        meta = {"name": name, "kind": "dermoscopic", "images": 800, "phantom": phantom}
        meta |= {"licence": "CC0", "credit": name, "classes": dict.fromkeys(classes, 400)}
        meta |= {"counts": {"overlap": 3}, "skipped": {"images": []}}
        task = {"attribute": "sex", "data": "main", "classes": classes, "without_group": 0}
        task["positive_rate"] = 0.2
        tasks = {"task": task | {"groups": {"female": 400, "male": 400}}}
        return Results([DatasetSummary("main", "trap sets", meta)], fairness_tasks=tasks, **fields)

    def build_full_results(self):
        """Build results for every section, with `SPECIAL_NAMES` for all user-defined names."""
        pixels = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
        sample = SampleImage(pixels, np.pad(np.ones((16, 16), bool), 8), "given", 1.0)
        methods = ("erm", "groupdro", "groupdro-oracle")
        influence, groups = dict.fromkeys(SPECIAL_NAMES, 0.4), tuple(SPECIAL_NAMES[:2])
        correlations = [
            {"set": part, "attribute": name, "correlation": 0.2}
            for part in ("train", "test")
            for name in SPECIAL_NAMES
        ]
        level = {"images": {"train": 6, "val": 1, "test": 3}, "correlations": correlations}
        fractions = np.array([0.25, np.nan])
        saliency = MethodSaliency(np.ones((2, 32, 32)), fractions, np.array([True, False]))
        search = {"bias": 1.0, "params": {"lr": 0.01}, "score": 0.9, "trials": 2, "failed": 0}
        results = self.build_results(
            SPECIAL_NAMES[0],
            phantom=True,
            classes=SPECIAL_NAMES[:2],
            notes=SPECIAL_NAMES,
            selected_models=[
                SelectedModel("fairderm-task", "erm", "It has the highest AUC."),
                SelectedModel("fairderm-other"),
            ],
            trap_runs=[
                self.build_trap_run(method, bias, run, 0.8 - run / 50, 0.9, {"$x$": 0.7}, influence)
                for bias in (0.0, 1.0)
                for method in methods
                for run in (1, 2)
            ],
            bias_levels=[level | {"bias": bias, "lesion_overlap": 0.42} for bias in (0.0, 1.0)],
            searches=[search | {"method": method} for method in methods],
            annotation_scores=[
                {"model": "m", "target": name, "measure": "AUC", "value": None}
                for name in SPECIAL_NAMES
            ],
            masked_samples=[sample],
            artifact_samples={
                "main": [ArtifactSamples(name, 0.5, [sample]) for name in SPECIAL_NAMES]
            },
            explanations=Explanations(1.0, [sample] * 2, fractions, {"erm": saliency}),
            fairness_runs=[
                self.build_fairness_run("erm", error_rates=(0.1, 0.4), groups=groups),
                self.build_fairness_run(
                    "fairprune", 1, self.build_pruning(0.2), (-0.2, -0.3, -0.1), groups=groups
                ),
            ],
        )
        return replace(results, setup={"Backbone": SPECIAL_NAMES[0]})


@pytest.fixture(scope="session")
def factory():
    return ResultsFactory()


@pytest.fixture(scope="session")
def full_report(factory, tmp_path_factory):
    """The directory of a report that has every section."""
    directory = tmp_path_factory.mktemp("full") / "é reports"
    write_report(factory.build_full_results(), directory)
    return directory


@pytest.fixture(scope="session")
def study_with_report(tiny_study, run_stages, tmp_path_factory):
    root = tmp_path_factory.mktemp("reported") / "study"
    return run_stages(shutil.copytree(tiny_study.root, root, symlinks=True), "report")
