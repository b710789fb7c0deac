"""The Gauss-Newton diagonal of the cross-entropy, for convolutional and linear weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from fairderm.errors import InputError

PrunableLayer = nn.Conv2d | nn.Linear

# The exact diagonal of C classes takes C - 1 backward passes.
MAX_EXACT_CLASS_COUNT = 4
# Per-sample gradients are computed in chunks of this many elements (512 MB).
MAX_GRADIENT_ELEMENTS = 2**27


class _LayerCall(NamedTuple):
    weight_name: str
    inputs: Tensor
    output_edge: GradientEdge


def find_prunable_layers(model: nn.Module) -> dict[str, PrunableLayer]:
    """Return the convolutional and linear layers of `model`, by their weight's parameter name."""
    return {
        f"{name}.weight".lstrip("."): module
        for name, module in model.named_modules()
        if isinstance(module, PrunableLayer)
    }


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device of the first prunable layer of `model`, or raise `InputError` if none."""
    for layer in find_prunable_layers(model).values():
        return layer.weight.device
    raise InputError("model has no Conv2d or Linear layer. Only their weights can be pruned.")


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Set `model` to evaluation mode without autocast, and restore each module's mode on exit."""
    training_flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.autocast(get_model_device(model).type, enabled=False):
            yield
    finally:
        for module, training in training_flags.items():
            module.training = training


def gauss_newton_diagonal(
    model: nn.Module, batches: Iterable[Tensor], *, draws: int | None = None, seed: int = 0
) -> dict[str, Tensor]:
    """Compute the Gauss-Newton diagonal of the mean cross-entropy. It does not depend on labels.

    Args:
        model: Maps a batch to N x classes logits. It is not modified.
        batches: Batches of inputs.
        draws: Number of backward passes for an unbiased random estimate. By default, the result is
            exact for up to four classes, and an estimate from one pass for more.
        seed: Seed of the random estimate.

    Returns:
        A tensor of each weight's shape, by parameter name. Layers whose `forward` does not
        contribute to the logits are omitted.

    Raises:
        InputError: `batches` is empty, or `model` has no prunable layer or fewer than two logits.
    """
    layers = find_prunable_layers(model)
    device = get_model_device(model)
    generator = torch.Generator(device).manual_seed(seed)
    totals: dict[str, Tensor] = {}
    sample_count = 0
    with use_evaluation_mode(model), torch.enable_grad():
        for inputs in filter(len, batches):
            logits, calls = _trace_forward_pass(model, layers, inputs.to(device))
            sample_count += len(logits)
            for factor in _iterate_hessian_factors(logits.detach(), draws, generator):
                for name, (patches, gradients) in _propagate_factor(logits, factor, calls, layers):
                    if name not in totals:
                        shape = (gradients.shape[1], gradients.shape[3], patches.shape[3])
                        totals[name] = gradients.new_zeros(shape)
                    _add_squared_gradients(totals[name], patches, gradients)
    if not sample_count:
        raise InputError("batches contains no inputs. The curvature needs at least one.")
    return {
        name: _reshape_to_weight(total / sample_count, layers[name])
        for name, total in totals.items()
    }


def _trace_forward_pass(
    model: nn.Module, layers: dict[str, PrunableLayer], inputs: Tensor
) -> tuple[Tensor, list[_LayerCall]]:
    """Return the logits of `inputs`, and a record of each call of `layers`."""
    calls = []
    differentiable_zero = torch.zeros((), device=inputs.device, requires_grad=True)

    def record_call(name: str, _: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        # The sum has a gradient even in a frozen model, and keeps it through an in-place ReLU.
        output = output + differentiable_zero
        calls.append(_LayerCall(name, arguments[0].detach(), get_gradient_edge(output)))
        return output

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        logits = model(inputs)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            f"The output of model has shape {tuple(logits.shape)}; expected N x classes logits. "
            "Return two columns for two classes."
        )
    return logits, calls


def _iterate_hessian_factors(
    logits: Tensor, draws: int | None, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield vectors whose outer products sum to diag(p) - ppᵀ, exactly or in expectation."""
    probabilities = logits.softmax(1)
    class_count = logits.shape[1]
    if draws is None and class_count <= MAX_EXACT_CLASS_COUNT:
        # The columns of the Cholesky factor: each class against those with a higher index.
        for index in range(class_count - 1):
            tail_probability = logits[:, index:].softmax(1)[:, 1:].sum(1)
            factor = torch.zeros_like(logits)
            factor[:, index] = 1
            factor[:, index + 1 :] = -logits[:, index + 1 :].softmax(1)
            yield factor * (probabilities[:, index] * tail_probability).sqrt()[:, None]
        return
    # For a confident prediction, random signs have a lower variance than sampled labels.
    pass_count = draws or 1
    for _ in range(pass_count):
        signs = torch.empty_like(logits).bernoulli_(0.5, generator=generator) * 2 - 1
        signed_roots = signs * (probabilities / pass_count).sqrt()
        yield signed_roots - probabilities * signed_roots.sum(1, keepdim=True)


def _propagate_factor(
    logits: Tensor, factor: Tensor, calls: list[_LayerCall], layers: dict[str, PrunableLayer]
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Backpropagate `factor`, and yield each weight's name with its `_unfold_positions` result."""
    output_edges = [call.output_edge for call in calls]
    output_gradients = torch.autograd.grad(
        logits, output_edges, factor, retain_graph=True, allow_unused=True
    )
    pairs_by_name: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for call, gradient in zip(calls, output_gradients, strict=True):
        if gradient is not None:
            pairs_by_name.setdefault(call.weight_name, []).append((call.inputs, gradient))
    for name, pairs in pairs_by_name.items():
        unfolded = [_unfold_positions(layers[name], *pair, len(logits)) for pair in pairs]
        if len(unfolded) == 1:
            yield name, unfolded[0]
        else:
            # Each further call of a layer adds positions.
            patches, gradients = zip(*unfolded, strict=True)
            yield name, (torch.cat(patches, 2), torch.cat(gradients, 2))


def _unfold_positions(
    layer: PrunableLayer, inputs: Tensor, gradients: Tensor, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return input patches and output gradients, as samples x groups x positions x features."""
    if isinstance(layer, nn.Linear):
        return (
            inputs.reshape(sample_count, 1, -1, layer.in_features),
            gradients.reshape(sample_count, 1, -1, layer.out_features),
        )
    padding_mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(inputs, layer._reversed_padding_repeated_twice, padding_mode)
    # In channels-last format, gathering the patches copies long contiguous blocks.
    windows = padded.contiguous(memory_format=torch.channels_last)
    for axis, dilation in enumerate(layer.dilation):
        window_size = dilation * (layer.kernel_size[axis] - 1) + 1
        windows = windows.unfold(2 + axis, window_size, layer.stride[axis])[..., ::dilation]
    patches = windows.unflatten(1, (layer.groups, -1)).permute(0, 1, 3, 4, 5, 6, 2)
    return (
        patches.reshape(sample_count, layer.groups, -1, layer.weight[0].numel()),
        gradients.flatten(2).unflatten(1, (layer.groups, -1)).mT,
    )


def _add_squared_gradients(total: Tensor, patches: Tensor, gradients: Tensor) -> None:
    """Add each sample's squared weight gradient to `total`, which is groups x outputs x inputs."""
    if patches.shape[2] == 1:
        total += torch.einsum(
            "ngo,ngi->goi", gradients[:, :, 0].square(), patches[:, :, 0].square()
        )
    elif total.is_cpu and len(total) == 1 and torch.backends.mkldnn.is_available():
        # The oneDNN kernel that torch.compile uses is twice as fast as `@` on AMD processors.
        for left, right in zip(gradients[:, 0].mT, patches[:, 0].mT, strict=True):
            weight_gradient = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
            total.addcmul_(weight_gradient, weight_gradient)
    else:
        chunk_size = max(1, MAX_GRADIENT_ELEMENTS // total.numel())
        chunks = zip(gradients.mT.split(chunk_size), patches.split(chunk_size), strict=True)
        for left, right in chunks:
            total += (left @ right).square_().sum(0)


def _reshape_to_weight(total: Tensor, layer: PrunableLayer) -> Tensor:
    output_count, input_count, *kernel_shape = layer.weight.shape
    return total.reshape(output_count, *kernel_shape, input_count).movedim(-1, 1).contiguous()
