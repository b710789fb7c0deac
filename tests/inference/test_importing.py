"""Checkpoints as people save them, and the preprocessing that they were trained with."""

import argparse
import collections
import functools
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

from fairderm.data.images import read_mask, read_square
from fairderm.data.preprocessing import Preprocessing
from fairderm.errors import InputError
from fairderm.inference.checkpoints import read_state_dict
from fairderm.inference.importing import import_model
from fairderm.inference.predictor import Predictor
from fairderm.training.run_directory import Run
from fairderm.vision.networks import compute_last_feature_map


@functools.cache
def create_resnet(class_count=2):
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=class_count).eval()


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def import_checkpoint(checkpoint, directory, name="test_resnet", size=32):
    torch.save(checkpoint, directory / "weights.pt")
    import_model(name, directory / "weights.pt", directory / "run", classes=["a", "b"], size=size)
    return Run(directory / "run").load_network()


@torch.no_grad()
def assert_same_logits(network, reference, size=32):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(network(images), reference(images), atol=1e-5, rtol=1e-4)


CHECKPOINT_BUILDERS = {
    "lightning": lambda weights: {
        "state_dict": add_prefix("model.", weights) | {"loss_fn.weight": torch.ones(2)},
        "hyper_parameters": collections.defaultdict(list, root=Path("data")),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
    },
    "training": lambda weights: {
        "model_state_dict": weights,
        "best_auc": np.float64(0.9),
        "confusion": np.eye(2),
        "args": argparse.Namespace(lr=0.1),
    },
    "unknown_key": lambda weights: {"best": weights, "loss": torch.tensor(0.1)},
    "compiled": lambda weights: add_prefix("module._orig_mod.", weights),
    "dropout_head": lambda weights: {
        key.replace("fc.", "fc.1."): tensor for key, tensor in weights.items()
    },
    "separate_head": lambda weights: {
        f"backbone.{key}".replace("backbone.fc.", "head."): tensor
        for key, tensor in weights.items()
    },
    "whole_module": lambda _: create_resnet(),
}


@pytest.mark.parametrize("kind", CHECKPOINT_BUILDERS)
def test_import_model_accepts_checkpoint(tmp_path, kind):
    checkpoint = CHECKPOINT_BUILDERS[kind](create_resnet().state_dict())
    assert_same_logits(import_checkpoint(checkpoint, tmp_path), create_resnet())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["efficientnet_b0", "shufflenet_v2_x0_5"])
def test_import_model_accepts_torchvision_classifier(tmp_path, name):
    reference = torchvision.models.get_model(name, num_classes=2)
    # Without fitted batch-norm statistics, the logits would not depend on the input.
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], reference)
    network = import_checkpoint(reference.eval().state_dict(), tmp_path, name, 64)
    assert_same_logits(network, reference, 64)
    assert compute_last_feature_map(network, torch.randn(1, 3, 64, 64)).shape[2:] == (2, 2)


@pytest.mark.slow
def test_import_model_combines_heads_of_distilled_transformer(tmp_path):
    name = "deit_tiny_distilled_patch16_224"
    reference = timm.create_model(name, num_classes=2, img_size=32).eval()
    network = import_checkpoint(reference.state_dict(), tmp_path, name)
    assert_same_logits(network, reference)
    assert compute_last_feature_map(network, torch.randn(1, 3, 32, 32)).shape == (1, 192, 2, 2)


def test_import_model_lists_file_keys_beside_expected_keys(tmp_path):
    weights = create_resnet(3).state_dict()
    weights["stem.weight"] = weights.pop("conv1.0.weight")
    with pytest.raises(InputError, match=r"stem\.weight \[.*\] +conv1\.0\.weight") as error:
        import_checkpoint(weights, tmp_path)
    error.match(r"fc\.bias \[3\] +fc\.bias \[2\]")


def test_import_model_rejects_extra_layers(tmp_path):
    weights = add_prefix("model.", create_resnet().state_dict())
    with pytest.raises(InputError, match=r"calibration\.weight"):
        import_checkpoint(
            weights | add_prefix("calibration.", nn.Linear(2, 2).state_dict()), tmp_path
        )


def test_read_state_dict_rejects_ambiguous_checkpoint(tmp_path):
    weights = create_resnet().state_dict()
    torch.save({"teacher": weights, "student": weights}, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"teacher.*student"):
        read_state_dict(tmp_path / "a.pt")


def test_read_state_dict_does_not_call_function_beside_weights(tmp_path):
    class Callback:
        def __reduce__(self):
            return open, (str(tmp_path / "called"), "w")

    weights = create_resnet().state_dict()
    torch.save({"state_dict": weights, "callback": Callback()}, tmp_path / "a.pt")
    assert read_state_dict(tmp_path / "a.pt").keys() == weights.keys()
    assert not (tmp_path / "called").exists()


def write_photograph(path, width, height):
    pixels = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(path)
    return path


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("resize", [37, (40, 51), 32])
@pytest.mark.parametrize("shape", [(600, 450), (333, 517), (20, 30)])
def test_preprocessing_matches_torchvision(tmp_path, shape, resize, interpolation):
    path = write_photograph(tmp_path / "a.jpg", *shape)
    resized = transforms.Resize(resize, transforms.InterpolationMode(interpolation))(
        Image.open(path)
    )
    square, _ = read_square(path, 32, Preprocessing(resize, interpolation))
    np.testing.assert_allclose(square, transforms.CenterCrop(32)(resized), atol=1)


def test_read_mask_applies_preprocessing(tmp_path):
    mask = np.zeros((32, 64), bool)
    mask[:, :24] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    image_path = write_photograph(tmp_path / "a.jpg", 64, 32)
    actual = read_mask(tmp_path / "mask.png", image_path, (32, 32), Preprocessing(32))
    np.testing.assert_array_equal(actual, mask[:, 16:48])


@pytest.mark.slow
@torch.no_grad()
def test_imported_model_scores_as_in_torchvision(tmp_path, fairderm_cli):
    torch.manual_seed(0)
    reference = torchvision.models.mobilenet_v3_small(num_classes=2)
    path = write_photograph(tmp_path / "a.jpg", 600, 450)
    preprocess = transforms.Compose(
        [
            transforms.Resize(96),
            transforms.CenterCrop(64),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    images = preprocess(Image.open(path))[None]
    torch.optim.swa_utils.update_bn([torch.cat([images, torch.randn(7, 3, 64, 64)])], reference)
    nn.init.normal_(reference.classifier[-1].weight, std=0.2)
    torch.save(reference.eval().state_dict(), tmp_path / "weights.pt")
    options = ("--classes", "a,b", "--size", 64, "--resize", 96, "--out", tmp_path / "run")
    fairderm_cli("import", "mobilenet_v3_small", tmp_path / "weights.pt", *options)

    predictor = Predictor(tmp_path / "run")
    predictor.scorer.body = predictor.scorer.network.body  # fp32, which allows a tight tolerance.
    expected = reference(images).softmax(1)[0, 1].item()
    assert predictor.predict([path])["p_b"][0] == pytest.approx(expected, abs=2e-3)
