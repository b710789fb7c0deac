"""`fairderm import`, and the other commands on an imported model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms.v2 import functional

from fairderm import open_model

IMPORT_OPTIONS = ("--size", 32, "--out", "imported", "--classes")
IMPORT_COMMAND = ("import", "test_resnet", "weights.pt", *IMPORT_OPTIONS)


def write_checkpoint(architecture="test_resnet", output_count=2):
    """Save a random timm network to `weights.pt`, and return it."""
    torch.manual_seed(0)
    options = {"img_size": 32} if "vit" in architecture else {}
    network = timm.create_model(architecture, num_classes=output_count, **options)
    torch.nn.init.normal_(network.get_classifier().weight, std=0.3)
    torch.save(network.state_dict(), "weights.pt")
    return network.eval()


@torch.no_grad()
def compute_reference_logits(network, image_paths, mean=None, std=None):
    resized = [Image.open(path).resize((32, 32), Image.Resampling.BICUBIC) for path in image_paths]
    images = torch.stack([functional.to_image(image) / 255 for image in resized])
    config = network.pretrained_cfg
    return network(functional.normalize(images, mean or config["mean"], std or config["std"]))


@pytest.fixture
def image_paths(external_dataset):
    return sorted((external_dataset / "images").iterdir())[:8]


@pytest.mark.parametrize(
    ("architecture", "class_options", "expected_order"),
    [
        ("test_resnet", "benign,melanoma", "benign,melanoma"),
        ("test_resnet", "Melanoma,Benign", "Benign,Melanoma"),
        ("test_efficientnet", "sick,well --positive sick", "well,sick"),
        ("test_vit", "c,a,b", "c,a,b"),
    ],
)
def test_import_preserves_probabilities(
    architecture, class_options, expected_order, fairderm_cli, image_paths
):
    class_names = class_options.split()[0].split(",")
    network = write_checkpoint(architecture, len(class_names))
    save_file(network.state_dict(), "weights.safetensors")
    fairderm_cli(
        "import", architecture, "weights.safetensors", *IMPORT_OPTIONS, *class_options.split()
    )
    predictor = open_model("imported")
    actual = predictor.predict(image_paths)[[f"p_{name}" for name in class_names]].to_numpy()
    expected = compute_reference_logits(network, image_paths).softmax(1).numpy()
    assert actual == pytest.approx(expected, abs=0.02)
    assert predictor.classes == expected_order.split(",")


def test_import_accepts_single_logit_training_checkpoint_with_custom_normalization(
    fairderm_cli, image_paths
):
    network, mean, std = write_checkpoint(output_count=1), [0.1, 0.2, 0.3], [0.2, 0.1, 0.3]
    state = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, "weights.pt")
    fairderm_cli(*IMPORT_COMMAND, "benign,melanoma", "--mean", *mean, "--std", *std)
    actual = open_model("imported").predict(image_paths)["p_melanoma"].to_numpy()
    expected = compute_reference_logits(network, image_paths, mean, std).sigmoid()[:, 0].numpy()
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_imported_model_supports_evaluate_explain_and_prune(
    fairderm_cli,
    run_directory,
    external_dataset,
    image_paths,
    forced_pruning_ratio,
    compute_sparsity,
):
    network = open_model(run_directory).run.load_network()
    head_state = {f"fc.{name}": tensor for name, tensor in network.head.state_dict().items()}
    torch.save(network.body.state_dict() | head_state, "weights.pt")
    fairderm_cli(*IMPORT_COMMAND, "benign,melanoma")

    options = ("--by", "age", "--cut", 50, "--json")
    metrics = json.loads(fairderm_cli("evaluate", "imported", external_dataset, *options).out)
    assert metrics["images"] == 200
    assert set(metrics["audits"]["age"]["by_group"]) == {"under 50", "50 and over"}

    fairderm_cli("explain", "imported", image_paths[0], "--out", "maps")
    assert np.ptp(np.asarray(Image.open(f"maps/{image_paths[0].stem}.png"))) > 0

    options += ("--data", external_dataset, "--out", "pruned", "--trials", 1)
    summary = json.loads(fairderm_cli("prune", "imported", *options).out)
    assert compute_sparsity("pruned") == pytest.approx(forced_pruning_ratio, abs=1e-4)
    assert summary["after"] != summary["before"]
    assert len(open_model("pruned").predict(image_paths)) == len(image_paths)


def test_output_csv_escapes_spreadsheet_formulas(fairderm_cli, image_paths):
    write_checkpoint(output_count=3)
    fairderm_cli(*IMPORT_COMMAND, "=1+1,@a,+b")
    shutil.copy(image_paths[0], "=2+2.jpg")
    shutil.copy(image_paths[1], "007.jpg")
    fairderm_cli("predict", "imported", "=2+2.jpg", "007.jpg", "--out", "predicted.csv")
    Path("labels.csv").write_text("image,label\n=2+2.jpg,=1+1\n007.jpg,@a\n")
    fairderm_cli("evaluate", "imported", "labels.csv", "--out", "scored.csv")
    for path in (Path("predicted.csv"), Path("scored.csv")):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert {"'=2+2", "007", "p_=1+1"} < set(cells)
        assert not any(cell.startswith(("=", "@", "+")) for cell in cells)


def test_loading_weights_does_not_execute_pickle(fairderm_cli, planted_pickle, image_paths):
    pickle_path, marker_path = planted_pickle
    write_checkpoint()
    fairderm_cli(*IMPORT_COMMAND, "a,b")
    shutil.copy(pickle_path, "imported/weights.safetensors")
    output = fairderm_cli("predict", "imported", image_paths[0], "--out", "p.csv", code=1)
    assert "corrupt" in output.err
    shutil.rmtree("imported")
    shutil.copy(pickle_path, "weights.pt")
    assert "never runs code" in fairderm_cli(*IMPORT_COMMAND, "a,b", code=1).err
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("checkpoint", "options", "expected_message"),
    [
        (None, "a,b,c", "does not fit test_resnet with 3 classes"),
        (None, "a,a", "different names"),
        (None, "a,b --positive c", "--positive must be"),
        (None, "a,b --mean 124 116 104", "from 0 to 1"),
        (None, "a,b --std 0 1 1", "cannot be 0"),
        (b"", "a,b", "not a state dict"),
        (b"<html>Not found</html>", "a,b", "not a state dict"),
        (b"version https://git-lfs", "a,b", "not a state dict"),
        (torch.zeros(3), "a,b", "not a state dict"),
        ({"net": {"fc.bias": torch.zeros(2)}}, "a,b", "does not fit"),
        (None, "a,b --resize 16", "smaller than the crop"),
        (None, "a,b --resize big", "expected pixels"),
        ({"fc.bias": torch.full((2,), torch.nan)}, "a,b", "not finite"),
    ],
)
def test_import_rejects_invalid_checkpoint_or_options(
    checkpoint, options, expected_message, fairderm_cli
):
    write_checkpoint()
    if isinstance(checkpoint, bytes):
        Path("weights.pt").write_bytes(checkpoint)
    elif checkpoint is not None:
        torch.save(checkpoint, "weights.pt")
    assert expected_message in fairderm_cli(*IMPORT_COMMAND, *options.split(), code=1).err
    assert not Path("imported").exists()
