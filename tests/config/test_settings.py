from pathlib import Path

import pytest

from fairderm.config.params import read_params, render_params
from fairderm.config.profiles import PROFILES_FILE, load_profile
from fairderm.config.settings import STUDY_FORMAT
from fairderm.config.validation import check_settings
from fairderm.errors import InputError
from fairderm.yaml_files import read_yaml

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def parse_settings(tmp_path):
    """Reads and validates a `params.yaml` that contains `text` and `inputs.images`."""

    def read_and_check(text):
        (tmp_path / "params.yaml").write_text(f"inputs: {{images: photos}}\n{text}\n")
        settings = read_params(tmp_path / "params.yaml")
        check_settings(settings)
        return settings

    return read_and_check


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trian: {}", "trian is not a setting. Did you mean train"),
        ("train: {epoch: 3}", "train.epoch is not a setting. Did you mean epochs"),
        ("masks: {train: {augment: {hu: 0}}}", "masks.train.augment.hu .* Did you mean hue"),
        ("sensitive: {age: {column: age, cutt: 3}}", "sensitive.age.cutt .* Did you mean cut"),
        ("fairness: {tasks: [{by: sex, lable: x}]}", "tasks.0.lable .* Did you mean label"),
        ("fairness: {tasks: [{by: sex, train: {lrr: 1}}]}", "tasks.0.train.lrr .* mean lr"),
        ("fairness: {tasks: [{by: sexx}]}", "tasks.0.by .* Did you mean sex"),
        ("data: {columns: {lable: x}}", "data.columns.lable.* Did you mean label"),
        ("train: {optimizer: adam}", "train.optimizer.* Did you mean adamw"),
        ("trap: {methods: [groupdor]}", "trap.methods .* Did you mean groupdro"),
        ("options: {groupdro: {adjust: 1}}", "options.groupdro .* Did you mean adjustment"),
        ("options: {erm: {sampler: class}}", "options.erm.sampler .* Did you mean classes"),
        ("options: {groupdro: {step: fast}}", "options.groupdro.step must be a number"),
        ("model: {backbone: resnet51}", "no backbone named resnet51"),
        ("weights: {resnet50: mine.pt}", "weights .* Did you mean resnet50.tv_in1k"),
        ("trap: {biases: [0, 1.5]}", "trap.biases.1: .*less than or equal to 1, not 1.5"),
        ("train: {lr: -1}", "train.lr: .*greater than 0"),
        ("trap: {shares: [0.6, 0.3, 0.3]}", "trap.shares: .*add up to 1"),
        ("search: {then: {rsc: {features: [0.5, 2]}}}", "search.then.rsc.features is out of range"),
        ("search: {bias: 0.4}", "search.bias must be"),
        ("outside: {val: photos}", "name 'val' is not available"),
        ("fairness: {tasks: [{by: sex}, {by: sex}]}", "tasks.1 .* duplicates an earlier task"),
        ("fairness: {methods: [advrev]}", "fairness.methods .* must contain erm"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("train: [", "not valid YAML"),
        (f"format: {STUDY_FORMAT + 1}\nnew_section: {{}}", "format version.*Upgrade fairderm"),
    ],
)
def test_invalid_setting_error_names_key_and_suggestion(parse_settings, text, message):
    with pytest.raises(InputError, match=message):
        parse_settings(text)


def test_exponent_without_decimal_point_parses_as_number(parse_settings):
    settings = parse_settings("train: {lr: 1e-5}\noptions: {groupdro: {step: 1e-2}}")
    assert settings.train.lr == 0.00001 and settings.options["groupdro"]["step"] == 0.01


def test_numeric_looking_class_names_round_trip_as_strings(tmp_path):
    names = ["1e5", "08", "007", "0o7", "1_0", "no", "=1+1", "é: #x"]
    settings = load_profile("demo", {"task": {"negative": names}})
    (tmp_path / "params.yaml").write_text(render_params(settings), encoding="utf-8")
    assert read_params(tmp_path / "params.yaml").task.negative == names


@pytest.mark.parametrize("name", read_yaml(PROFILES_FILE))
def test_profile_round_trips_and_passes_validation(name, tmp_path):
    settings = load_profile(name, {"inputs": {"images": "photos"}})
    (tmp_path / "params.yaml").write_text(render_params(settings), encoding="utf-8")
    assert read_params(tmp_path / "params.yaml") == settings
    check_settings(settings)


def test_repository_params_match_demo_profile():
    assert (REPOSITORY_ROOT / "params.yaml").read_text() == render_params(load_profile("demo"))
