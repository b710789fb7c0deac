"""Match the keys of a user's state dict to those of a model."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

# Tensors that a training wrapper stores beside the model, and that do not affect its predictions.
_TRAINING_ONLY_PATTERN = re.compile(r"(^|[._])(loss|criterion|metrics?|ema|aux\d|AuxLogits)[._]")
_MAX_LISTED_KEYS = 5


@dataclass(frozen=True)
class KeyMatch:
    """The result of `match_state_dict`.

    Attributes:
        tensors: The file's tensors, by the model's keys.
        unexpected: Shapes by the file's keys, for tensors that the model lacks or shapes otherwise.
        missing: Shapes by the model's keys, for tensors that the file lacks or shapes otherwise.
    """

    tensors: dict[str, Tensor]
    unexpected: dict[str, list[int]]
    missing: dict[str, list[int]]

    @property
    def mismatch_count(self) -> int:
        """The number of keys, on either side, without a counterpart."""
        return len(self.unexpected) + len(self.missing)

    def format_mismatches(self) -> str:
        """Return a table of the first unmatched keys: the file's beside the expected ones."""
        left = _format_column("In the file", self.unexpected)
        right = _format_column("Expected", self.missing)
        width = max(map(len, left))
        rows = itertools.zip_longest(left, right, fillvalue="")
        return "\n".join(f"  {first:<{width}}    {second}".rstrip() for first, second in rows)


def match_state_dict(
    tensors: dict[str, Tensor], expected: dict[str, Tensor], classifier_names: list[str]
) -> KeyMatch:
    """Map `tensors` to the keys of `expected`.

    This removes a wrapper's prefix, such as `model.` or `module.`, finds a linear classifier that
    is stored under another name, and converts a single logit to two.

    Args:
        tensors: The file's state dict.
        expected: The model's state dict.
        classifier_names: The names of the model's classifier modules.
    """
    model_keys = {key: key.replace("_orig_mod.", "") for key in tensors}  # From `torch.compile`.
    prefix = _find_prefix(list(model_keys.values()), set(expected))
    file_keys = {
        model_key.removeprefix(prefix): key
        for key, model_key in model_keys.items()
        if model_key.startswith(prefix) and model_key.removeprefix(prefix) in expected
    }
    used_keys = set(file_keys.values())
    extra_keys = [
        key for key in tensors if key not in used_keys and not _TRAINING_ONLY_PATTERN.search(key)
    ]
    if len(classifier_names) == 1 and f"{classifier_names[0]}.weight" not in file_keys:
        layer_names = {key.rpartition(".")[0] for key in extra_keys}
        moved_keys = {f"{classifier_names[0]}.{key.rpartition('.')[2]}": key for key in extra_keys}
        if len(layer_names) == 1 and moved_keys.keys() <= expected.keys():
            file_keys, extra_keys = file_keys | moved_keys, []

    matched = {}
    for key, file_key in file_keys.items():
        tensor = tensors[file_key]
        is_classifier = key.rpartition(".")[0] in classifier_names
        if is_classifier and tensor.shape[:1] == (1,) and len(expected[key]) == 2:
            tensor = torch.cat([torch.zeros_like(tensor), tensor])  # sigmoid(z) = softmax(0, z)[1]
        if tensor.shape == expected[key].shape:
            matched[key] = tensor
        else:
            extra_keys.append(file_key)
    for name in classifier_names:
        if f"{name}.weight" in matched and f"{name}.bias" in expected.keys() - file_keys.keys():
            matched[f"{name}.bias"] = torch.zeros_like(expected[f"{name}.bias"])
    return KeyMatch(
        tensors=matched,
        unexpected={key: list(tensors[key].shape) for key in extra_keys},
        missing={
            key: list(tensor.shape)
            for key, tensor in expected.items()
            if key not in matched and not key.endswith("num_batches_tracked")
        },
    )


def _find_prefix(keys: list[str], expected_keys: set[str]) -> str:
    """Return the shortest of the prefixes whose removal turns most `keys` into `expected_keys`."""
    counts = Counter(
        key[:start]
        for key in keys
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected_keys
    )
    return max(counts, key=lambda prefix: (counts[prefix], -len(prefix)), default="")


def _format_column(title: str, shapes: dict[str, list[int]]) -> list[str]:
    lines = [f"{key} {shape}" for key, shape in itertools.islice(shapes.items(), _MAX_LISTED_KEYS)]
    return [f"{title} ({len(shapes)} unmatched)", *lines]
