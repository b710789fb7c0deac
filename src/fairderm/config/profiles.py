"""The profiles that a new study starts from."""

from pathlib import Path
from typing import Any

from fairderm.config.params import translate_validation_errors
from fairderm.config.settings import Settings, merge_dicts
from fairderm.errors import InputError, format_suggestion
from fairderm.yaml_files import read_yaml

PROFILES_FILE = Path(__file__).with_name("profiles.yaml")


def load_profile(name: str, changes: dict[str, Any] | None = None) -> Settings:
    """Return the settings of the profile `name`, with the nested `changes` applied.

    Raises:
        InputError: The profile does not exist, or a change is not a valid setting.
    """
    profiles = read_yaml(PROFILES_FILE)
    if name not in profiles:
        raise InputError(f"There is no profile named {name}. {format_suggestion(name, profiles)}")
    with translate_validation_errors():
        return Settings.model_validate(
            merge_dicts({"profile": name, **profiles[name]}, changes or {})
        )
