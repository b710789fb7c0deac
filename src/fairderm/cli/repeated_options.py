"""A command class that rejects a repeated single-value option, whose last value would win."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from fairderm.errors import InputError


class StrictCommand(TyperCommand):
    """A command in which only an option declared as a list may occur more than once."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and raise `InputError` if a single-value option is repeated."""
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(parameters).items():
            is_single_value = isinstance(parameter, TyperOption) and not (
                parameter.multiple or parameter.is_flag or parameter.count
            )
            if is_single_value and count > 1:
                raise InputError(
                    f"{parameter.opts[0]} is set {count} times; expected at most once. "
                    "Keep one value, or run the command once for each."
                )
        return super().parse_args(ctx, args)
