"""Reading `params.yaml` with errors that name the key, and writing it with its comments."""

import dataclasses
import io
import re
import textwrap
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from ruamel.yaml import YAML

from fairderm.config.settings import STUDY_FORMAT, Settings, SettingsSection
from fairderm.errors import InputError, format_suggestion
from fairderm.storage import check_format
from fairderm.training.config import DeviceConfig
from fairderm.yaml_files import read_yaml

PARAMS = "params.yaml"
LINE_WIDTH = 100


def read_params(path: Path) -> Settings:
    """Read and validate a `params.yaml`.

    Raises:
        InputError: The file is not YAML, has a later format, or has an invalid setting.
    """
    content = read_yaml(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int):
        check_format(content["format"], path, STUDY_FORMAT)
    with translate_validation_errors():
        return Settings.model_validate(content)


@contextmanager
def translate_validation_errors(key_prefix: str = "") -> Iterator[None]:
    """Raise a `ValidationError` as an `InputError` that names each key, after `key_prefix`."""
    try:
        yield
    except ValidationError as error:
        messages = [_format_error(details, key_prefix) for details in error.errors()]
        raise InputError("\n".join(f"{PARAMS}: {message}" for message in messages)) from error


def _format_error(error: Any, key_prefix: str) -> str:
    location = [part for part in error["loc"] if part != "[key]"]
    key = key_prefix + ".".join(map(str, location))
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        section: Any = Settings
        for part in location[:-1]:
            if annotation := typing.get_type_hints(section).get(part):
                section = (typing.get_args(annotation) or [annotation])[-1]
        return f"{key} is not a setting. {format_suggestion(location[-1], _get_comments(section))}"
    actual = "" if isinstance(error["input"], dict) else f", not {error['input']!r}"
    hint = ""
    if error["type"] == "literal_error":
        choices = re.findall("'(.*?)'", error["ctx"]["expected"])
        hint = " " + format_suggestion(str(error["input"]), choices)
    return f"{key or 'its content'}: {error['msg']}{actual}.{hint}"


@cache
def _get_schemas() -> dict[str, Any]:
    # A dataclass's schema lacks the descriptions of inherited fields, so list its base as well.
    adapter = TypeAdapter(tuple[Settings, DeviceConfig], config=SettingsSection.model_config)
    return adapter.json_schema()["$defs"]


def _get_comments(section: type) -> dict[str, str]:
    """Map each setting of `section` to its description."""
    comments: dict[str, str] = {}
    for cls in reversed(section.__mro__):
        for name, field in _get_schemas().get(cls.__name__, {}).get("properties", {}).items():
            comments[name] = " ".join(field.get("description", comments.get(name, "")).split())
    return comments


def render_params(settings: Settings) -> str:
    """Return the text of a `params.yaml` that lists every setting with its comment."""
    return "\n".join(_render_section(settings, settings.model_dump(mode="json"), "")).strip() + "\n"


def _render_section(section: Any, values: dict[str, Any], indent: str) -> Iterator[str]:
    for name, comment in _get_comments(type(section)).items():
        value, serialized = getattr(section, name), values[name]
        if not indent and isinstance(serialized, dict):
            yield ""
        if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            yield f"{indent}{name}:"
            yield from _render_section(value, serialized, indent + "  ")
            continue
        if isinstance(value, list) and value and isinstance(value[0], BaseModel):
            serialized = [item.model_dump(exclude_defaults=True) for item in value]
        text = _dump_setting(name, serialized)
        line = f"{indent}{text}  # {comment}"
        if "\n" in text or len(line) > LINE_WIDTH:
            prefix = f"{indent}# "
            yield textwrap.fill(
                comment, LINE_WIDTH, initial_indent=prefix, subsequent_indent=prefix
            )
            line = textwrap.indent(text, indent)
        yield line


def _dump_setting(name: str, value: Any) -> str:
    """Serialize one setting: innermost collections inline, except mappings to text."""
    maps_to_text = isinstance(value, dict) and all(isinstance(v, str) for v in value.values())
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = None if isinstance(value, dict | list) and not maps_to_text else False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2 * LINE_WIDTH
    yaml.dump({name: value}, stream)
    return stream.getvalue().rstrip()
