import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from fairderm.errors import InputError
from fairderm.pruning import curvature
from fairderm.pruning.curvature import find_prunable_layers, gauss_newton_diagonal


class ResidualNetwork(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4))
        self.branch[1].running_mean.normal_()
        self.branch[1].running_var.uniform_(0.5, 2)
        self.head = nn.Linear(4, class_count)

    def forward(self, images):
        features = self.stem(images)
        output = self.branch(features)
        output += features
        return self.head(output.relu_().mean((2, 3)))


class TokenNetwork(nn.Module):
    """Token inputs, an in-place ReLU on them, and a layer that is called twice."""

    def __init__(self, class_count):
        super().__init__()
        self.mix = nn.Linear(6, 6)
        self.head = nn.Linear(6, class_count)

    def forward(self, images):
        tokens = self.mix(images.flatten(1, 2)).relu_()
        return self.head(self.mix(tokens).tanh().mean(1))


def build_irregular_convolutions(class_count):
    return nn.Sequential(
        nn.Conv2d(2, 4, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", groups=4),
        nn.Conv2d(4, 3, 1, stride=2),
        nn.Conv2d(3, class_count, (2, 3)),
        nn.Flatten(),
    )


def compute_reference_diagonal(model, inputs):
    """Jᵀ (diag(p) - ppᵀ) J, one sample and one logit at a time."""
    weights = {name: layer.weight for name, layer in find_prunable_layers(model.eval()).items()}
    totals = dict.fromkeys(weights, 0)
    for sample in inputs:
        logits = model(sample[None])[0]
        p = logits.detach().double().softmax(0)
        rows = [
            torch.autograd.grad(logit, list(weights.values()), retain_graph=True)
            for logit in logits
        ]
        for name, columns in zip(weights, zip(*rows, strict=True), strict=True):
            jacobian = torch.stack(columns).double()
            totals[name] += torch.einsum(
                "a...,ab,b...->...", jacobian, p.diag() - p.outer(p), jacobian
            )
    return {name: (total / len(inputs)).float() for name, total in totals.items()}


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(7, 2, 6, 6)


@pytest.mark.parametrize("gpu_path", [False, True])
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "build_model", [ResidualNetwork, TokenNetwork, build_irregular_convolutions]
)
def test_diagonal_matches_per_sample_jacobians(
    inputs, build_model, class_count, gpu_path, monkeypatch
):
    if gpu_path:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        monkeypatch.setattr(curvature, "MAX_GRADIENT_ELEMENTS", 150)
    model = build_model(class_count)
    actual = gauss_newton_diagonal(model, inputs.split(3))
    torch.testing.assert_close(
        actual, compute_reference_diagonal(model, inputs), rtol=1e-4, atol=1e-9
    )


def test_diagonal_matches_hessian_of_relu_network(inputs):
    model, labels = ResidualNetwork(3).eval(), torch.randint(3, (7,))
    for name, actual in gauss_newton_diagonal(model, [inputs]).items():

        def compute_loss(weight, name=name):
            logits = torch.func.functional_call(model, {name: weight}, inputs)
            return functional.cross_entropy(logits, labels)

        hessian = torch.autograd.functional.hessian(compute_loss, model.get_parameter(name))
        expected = hessian.reshape(actual.numel(), -1).diagonal()
        torch.testing.assert_close(actual.flatten(), expected, rtol=1e-4, atol=1e-8)


def test_sampled_estimate_converges(inputs):
    model = ResidualNetwork(8)
    exact = compute_reference_diagonal(model, inputs)

    def compute_error(draws):
        actual = gauss_newton_diagonal(model, [inputs], draws=draws)
        return max((actual[name] - exact[name]).norm() / exact[name].norm() for name in exact)

    assert compute_error(400) < min(0.05, compute_error(None) / 4)


@pytest.mark.parametrize("class_count", [3, 8])
def test_diagonal_is_finite_for_saturated_logits(inputs, class_count):
    actual = gauss_newton_diagonal(ResidualNetwork(class_count), [inputs * 1e5])
    assert all(values.isfinite().all() for values in actual.values())


def test_diagonal_does_not_modify_model(inputs):
    model = ResidualNetwork(2)
    model.stem.eval().requires_grad_(False)
    original = copy.deepcopy(model)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual = gauss_newton_diagonal(model, [inputs])
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [
        module.training for module in original.modules()
    ]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    torch.testing.assert_close(
        actual, compute_reference_diagonal(original.requires_grad_(), inputs)
    )


def test_diagonal_omits_unused_layer(inputs):
    model = ResidualNetwork(2)
    model.adversary = nn.Linear(4, 2)
    assert "adversary.weight" not in gauss_newton_diagonal(model, [inputs])


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_vit", {"img_size": 32})],
)
def test_diagonal_matches_jacobians_of_timm_models(name, options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=2, **options)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    images = torch.randn(2, 3, 32, 32)
    actual, expected = (
        gauss_newton_diagonal(model, [images]),
        compute_reference_diagonal(model, images),
    )
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert (actual[key] - values).norm() <= 1e-3 * values.norm()


def test_diagonal_rejects_invalid_model_or_batches(inputs):
    with pytest.raises(InputError, match="no inputs"):
        gauss_newton_diagonal(ResidualNetwork(2), [])
    with pytest.raises(InputError, match="two columns"):
        gauss_newton_diagonal(ResidualNetwork(1), [inputs])
    with pytest.raises(InputError, match="no Conv2d or Linear"):
        gauss_newton_diagonal(nn.Flatten(), [inputs])
