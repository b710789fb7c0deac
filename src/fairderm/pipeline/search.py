"""The two-step hyperparameter search for one method at one bias level, on Optuna.

A search is a generator: it yields the trial runs that it needs next and is sent their results, so
one coordinator can run many searches on one pool of workers. It is deterministic and every result
is stored, so after an interruption it replays its finished trials without training.
"""

import itertools
import logging
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from fairderm.config.params import PARAMS
from fairderm.config.settings import SearchSettings
from fairderm.errors import InputError
from fairderm.methods._base import Samples
from fairderm.pipeline.trials import TrialResult, TrialRun
from fairderm.storage import compute_hash
from fairderm.study.records import Record
from fairderm.study.specs import apply_hyperparameters
from fairderm.training.spec import RunSpec

log = logging.getLogger(__name__)
optuna.logging.set_verbosity(optuna.logging.WARNING)
TrialRequests = Generator[list[TrialRun], list[TrialResult], None]
STARTUP_TRIAL_COUNT = 4


class HyperparameterSearch:
    """The state of one search.

    Args:
        record: The search's record. Its `key` is replaced.
        specs: The runs that each trial's score is averaged over.
        test_samples: For each of `specs`, the test set that an oracle is scored on, or None.
        settings: The search space and sampler.
    """

    def __init__(
        self,
        record: Record,
        specs: list[RunSpec],
        test_samples: list[Samples | None],
        settings: SearchSettings,
    ) -> None:
        key = compute_hash([spec.key for spec in specs], settings.model_dump())
        self.record = replace(record, key=key)
        self.specs, self.test_samples, self.settings = specs, test_samples, settings
        self.trial_records: list[Record] = []
        self.best_params: dict[str, Any] = {}
        self.best_score = -np.inf
        self.pruned_specs: list[RunSpec] = []
        """The runs that Optuna's pruner stopped early."""

    def request_trials(self) -> TrialRequests:
        """Search `lr` and `weight_decay`, then the method's options in `search.then`.

        Yields:
            Trial runs. The caller sends back their results in the same order.

        Raises:
            InputError: Every trial of the first step failed.
        """
        optimizer_space = {"lr": self.settings.lr, "weight_decay": self.settings.weight_decay}
        yield from self._search_space(optimizer_space, self.settings.sampler)
        if not self.best_params:
            raise InputError(
                f"Every trial of {self.record.method} at bias={self.record.bias:g} failed: "
                f"{self.trial_records[0].note}. Lower search.lr ({self.settings.lr}) in {PARAMS}."
            )
        if option_space := self.settings.then.get(self.specs[0].method):
            yield from self._search_space(option_space, "grid")

    def list_records(self) -> list[Record]:
        """Return the search's record with its best result, followed by its trials' records."""
        summary = replace(self.record, params=self.best_params, metrics={"score": self.best_score})
        return [summary, *self.trial_records]

    def _search_space(self, space: dict[str, list[float]], sampler: str) -> TrialRequests:
        """Search `space`, with the best parameters of the previous step held fixed."""
        optuna_study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(
                seed=self.specs[0].seed, n_startup_trials=STARTUP_TRIAL_COUNT
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=STARTUP_TRIAL_COUNT // 2),
        )
        fixed_params, pause_epochs = dict(self.best_params), []
        distributions: dict[str, BaseDistribution]
        if sampler == "grid":
            distributions = {
                name: CategoricalDistribution(values) for name, values in space.items()
            }
            points = list(itertools.product(*space.values()))
            for point in points:
                optuna_study.enqueue_trial(dict(zip(space, point, strict=True)))
            batch_sizes = [len(points)]
        else:
            distributions = {
                name: FloatDistribution(min(values), max(values), log=min(values) > 0)
                for name, values in space.items()
            }
            batch_sizes, epoch_count = [1] * self.settings.trials, self.specs[0].recipe.epochs
            if not self.record.oracle:
                pause_epochs = sorted({epoch_count // 4, epoch_count // 2} - {0})

        for batch_size in batch_sizes:
            active_trials = [optuna_study.ask(distributions) for _ in range(batch_size)]
            for pause_epoch in (*pause_epochs, None):
                results = yield [
                    TrialRun(
                        apply_hyperparameters(spec, fixed_params | trial.params), pause_epoch, test
                    )
                    for trial in active_trials
                    for spec, test in zip(self.specs, self.test_samples, strict=True)
                ]
                results_by_trial = itertools.batched(results, len(self.specs))
                active_trials = [
                    trial
                    for trial, trial_results in zip(active_trials, results_by_trial, strict=True)
                    if self._report_trial_result(trial, fixed_params, pause_epoch, trial_results)
                ]

    def _report_trial_result(
        self,
        trial: optuna.Trial,
        fixed_params: dict[str, Any],
        pause_epoch: int | None,
        results: tuple[TrialResult, ...],
    ) -> bool:
        """Report the mean score of `results` to Optuna, and return whether `trial` continues."""
        params = fixed_params | trial.params
        record = replace(
            self.record,
            run=len(self.trial_records) + 1,
            key=compute_hash(self.record.key, params),
            parent=self.record.id,
            params=params,
            history=results[0]["history"],
        )
        if failed_results := [result for result in results if result["score"] is None]:
            reason = failed_results[0]["failure"] or "its score is undefined"
            log.warning("A trial of %s with %s failed: %s.", record.method, params, reason)
            trial.study.tell(trial, state=TrialState.FAIL)
            self.trial_records.append(replace(record, state="failed", note=reason))
            return False

        score = float(np.mean([result["score"] for result in results]))
        record = replace(record, metrics={"score": score})
        if pause_epoch is not None:
            trial.report(score, pause_epoch)
            if not trial.should_prune():
                return True
            trial.study.tell(trial, state=TrialState.PRUNED)
            self.trial_records.append(replace(record, state="pruned"))
            self.pruned_specs += [apply_hyperparameters(spec, params) for spec in self.specs]
            return False
        trial.study.tell(trial, score)
        self.trial_records.append(record)
        if score > self.best_score:
            self.best_params, self.best_score = params, score
        return False
