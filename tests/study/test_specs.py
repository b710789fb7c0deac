from dataclasses import replace
from types import SimpleNamespace

import pytest

from fairderm.study.conditions import load_fairness_conditions, load_trap_conditions
from fairderm.study.specs import apply_hyperparameters, build_architecture, build_classifier_spec
from fairderm.study.study import Study
from fairderm.vision.architecture import ModelConfig


def test_apply_hyperparameters_prefers_method_option_to_training_setting(small_spec):
    spec = apply_hyperparameters(small_spec("rsc"), {"lr": 0.5, "batch": 0.25})
    assert (spec.recipe.lr, spec.recipe.batch, spec.options) == (0.5, 16, {"batch": 0.25})


@pytest.mark.slow
def test_fairness_options_override_study_options_in_that_branch_only(copy_study):
    options = {"adjusted": {"sampler": "classes", "strength": 2}}
    study = Study(copy_study(options=options, fairness={"options": {"adjusted": {"strength": 3}}}))
    fairness_spec = build_classifier_spec(load_fairness_conditions(study)[0], "adjusted", 1)
    assert fairness_spec.options == {"sampler": "classes", "strength": 3}
    trap_spec = build_classifier_spec(load_trap_conditions(study)[0], "adjusted", 1)
    assert trap_spec.options == options["adjusted"]


@pytest.mark.parametrize(
    ("antialias", "size", "expected"), [(True, 112, True), (True, 224, False), (False, 112, False)]
)
def test_build_architecture_antialiases_only_smaller_input(antialias, size, expected):
    settings = SimpleNamespace(data=SimpleNamespace(size=224, antialias=antialias))
    study = SimpleNamespace(settings=settings, get_weights_path=lambda _: None)
    assert build_architecture(study, ModelConfig(size=size)).antialias == expected


def test_antialias_changes_run_key(small_spec):
    spec = small_spec("erm")
    assert replace(spec, architecture=replace(spec.architecture, antialias=True)).key != spec.key
