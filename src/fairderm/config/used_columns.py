"""The columns of a data set's table that a study's settings refer to."""

from fairderm.config.settings import Settings


def list_used_columns(settings: Settings) -> list[str]:
    """Return the sorted attribute names in `settings`. A table may lack any of them."""
    return sorted(
        {
            *(attribute.column for attribute in settings.sensitive.values()),
            *settings.artifacts.names,
            *settings.trap.attributes,
            *settings.fairness.also_adjust_for,
        }
    )
