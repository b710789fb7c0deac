"""Read the weights in a training checkpoint, without running code from the file."""

import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fairderm.errors import InputError
from fairderm.vision.backbones import WEIGHT_LOADING_ERRORS

# In order of preference. As in timm, the moving average of the weights comes first.
STATE_DICT_KEYS = (
    "state_dict_ema",
    "model_ema",
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
)
_PARSING_ERRORS = (AssertionError, AttributeError, IndexError, TypeError, ValueError, struct.error)


class _InertObject:
    """Replaces each class or function that a checkpoint names. It only stores its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertMapping:
    """Replaces a dict subclass, because torch's restricted unpickler fills only plain dicts."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the model's tensors by name.

    Args:
        path: A safetensors file, or the result of `torch.save` for a state dict, a module, or a
            dict that contains one of them.

    Raises:
        InputError: The file is not a checkpoint, or has no state dict or several.
    """
    message = (
        f"{path} is not a state dict of tensors or a checkpoint that contains one, and fairderm "
        "never runs code from a file. Save model.state_dict() with safetensors or torch.save."
    )
    try:
        candidates = _find_state_dicts(_load_checkpoint(path))
    except (*WEIGHT_LOADING_ERRORS, *_PARSING_ERRORS) as error:
        raise InputError(message) from error
    if not candidates:
        raise InputError(message)
    if len(candidates) > 1:
        raise InputError(
            f"{path} has state dicts under {list(candidates)}; expected one. Save the classifier's "
            "on its own, or under the key 'state_dict'."
        )
    (state_dict,) = candidates.values()
    return state_dict


def _load_checkpoint(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    # Checkpoints also hold NumPy scalars, paths and configuration objects. Their classes are not
    # imported: the restricted unpickler builds a placeholder for each.
    is_archive = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    placeholders: list[Any] = [
        (_InertMapping if name.lower().endswith("dict") else _InertObject, name) for name in names
    ]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(path, map_location="cpu", weights_only=True)


def _find_state_dicts(value: Any, location: str = "") -> dict[str, dict[str, Tensor]]:
    """Return the state dicts in `value`, by their keys below `location`."""
    if isinstance(value, _InertObject):
        tensors = _collect_module_tensors(value)
        return {location: tensors} if tensors else {}
    if not isinstance(value, dict):
        return {}
    for key in STATE_DICT_KEYS:
        if state_dicts := _find_state_dicts(value.get(key), f"{location}/{key}".lstrip("/")):
            return state_dicts
    tensors = {str(name): item for name, item in value.items() if isinstance(item, Tensor)}
    # A layer's tensors have dotted names, unlike a stored loss or an optimizer's moments.
    if any("." in name for name in tensors):
        return {location: tensors}
    return {
        nested_location: state_dict
        for key, item in value.items()
        for nested_location, state_dict in _find_state_dicts(
            item, f"{location}/{key}".lstrip("/")
        ).items()
    }


def _collect_module_tensors(module: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return the state dict of a pickled `nn.Module`, from the attributes of its placeholder."""
    attributes = module.state if isinstance(module, _InertObject) else None
    if not isinstance(attributes, dict) or "_modules" not in attributes:
        return {}
    transient_names = attributes.get("_non_persistent_buffers_set", ())
    tensors = {
        prefix + name: tensor.detach()
        for name, tensor in (attributes["_parameters"] | attributes["_buffers"]).items()
        if isinstance(tensor, Tensor) and name not in transient_names
    }
    for name, child in attributes["_modules"].items():
        tensors |= _collect_module_tensors(child, f"{prefix}{name}.")
    return tensors
