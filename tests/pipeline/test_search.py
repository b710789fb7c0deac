import shutil

import pytest

from fairderm.errors import InputError
from fairderm.pipeline import trials
from fairderm.training.run_directory import Run
from fairderm.training.trainer import Trainer

pytestmark = pytest.mark.slow

SINGLE_SEARCH = {"biases": [1], "methods": ["erm"]}


def list_trials(study):
    return [record for record in study.read_records("search") if record.parent]


def test_train_reuses_best_trial_of_both_steps(copy_study, run_stages, trained_epochs):
    search = {"lr": [1e-6, 0.005], "weight_decay": [0.01, 1]}
    root = copy_study(trap={"biases": [1], "methods": ["erm", "groupdro"]}, search=search)
    study = run_stages(root, "split search")
    trained_epochs.clear()
    for record in run_stages(root, "train").read_records("train"):
        method_trials = [trial for trial in list_trials(study) if trial.method == record.method]
        grid = [(trial.params["lr"], trial.params["weight_decay"]) for trial in method_trials[:4]]
        assert grid == [(1e-6, 0.01), (1e-6, 1), (0.005, 0.01), (0.005, 1)]
        assert len(method_trials) == {"erm": 4, "groupdro": 6}[record.method]
        best_trial = max(method_trials, key=lambda trial: trial.metrics["score"])
        description = Run(study.get_run_directory(record)).description
        assert best_trial.params.items() <= (description["recipe"] | description["options"]).items()
        assert description["best"]["score"] == best_trial.metrics["score"]
    assert not trained_epochs


def test_search_continues_after_nan_trial(copy_study, run_stages, update_settings):
    root = copy_study(trap=SINGLE_SEARCH, search={"lr": [1e30, 0.005]})
    study = run_stages(root, "split search")
    failed, finished = list_trials(study)
    assert (failed.state, finished.state) == ("failed", "finished") and "NaN" in failed.note
    assert study.read_index("search")["chosen"][0]["params"]["lr"] == 0.005
    update_settings(root, search={"lr": [1e30]})
    with pytest.raises(InputError, match=r"Every trial of erm.*NaN.*search.lr"):
        run_stages(root, "search")


def test_search_rejects_model_with_constant_output(copy_study, run_stages, monkeypatch):
    original_train_epoch = Trainer.train_epoch

    def train_and_zero_head(self, *arguments):
        loss = original_train_epoch(self, *arguments)
        if self.spec.recipe.lr == 0.001:
            self.network.head.weight.data.zero_()
        return loss

    monkeypatch.setattr(Trainer, "train_epoch", train_and_zero_head)
    root = copy_study(trap=SINGLE_SEARCH, search={"lr": [0.001, 0.005]})
    study = run_stages(root, "split search")
    assert "same probabilities" in list_trials(study)[0].note
    assert study.read_index("search")["chosen"][0]["params"]["lr"] == 0.005


def test_tpe_prunes_trials_and_resumes_with_identical_results(
    copy_study, run_stages, trained_epochs, monkeypatch
):
    search = {"sampler": "tpe", "lr": [1e-6, 0.02], "weight_decay": [0, 0.1], "trials": 7}
    root = copy_study(trap=SINGLE_SEARCH, search=search, train={"epochs": 4})
    expected_trials = list_trials(run_stages(root, "split search"))
    pruned_trials = [trial for trial in expected_trials if trial.state == "pruned"]
    assert len(expected_trials) == 7 and pruned_trials
    assert all(len(trial.history) < 4 for trial in pruned_trials)
    epoch_count = len(trained_epochs)
    assert epoch_count == sum(len(trial.history) for trial in expected_trials)
    assert not any((root / ".scratch" / "unfinished").iterdir())

    shutil.rmtree(root / "outputs" / "search")
    shutil.rmtree(root / ".scratch")
    trained_epochs.clear()
    original_write_json = trials.write_json

    def write_or_interrupt(*arguments):
        if len(trained_epochs) > epoch_count // 2:
            raise KeyboardInterrupt
        original_write_json(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "write_json", write_or_interrupt)
        run_stages(root, "search")
    resumed_trials = list_trials(run_stages(root, "search"))
    assert len(trained_epochs) == epoch_count
    for expected, resumed in zip(expected_trials, resumed_trials, strict=True):
        assert (resumed.params, resumed.state) == (expected.params, expected.state)
        assert resumed.metrics == expected.metrics
