"""Formatting the account's estimates, in which None is undefined."""

from collections.abc import Callable

from fairderm.report.formatting import UNDEFINED, format_number
from fairderm.report.model.blocks import Cell, Estimate


def format_rate(value: float | None) -> str:
    """Format the fraction `value` as a percentage with one decimal."""
    return UNDEFINED if value is None else f"{value:.1%}"


def format_threshold(threshold: float) -> str:
    """Format `threshold` with four significant digits."""
    return f"{threshold:.4g}"


def format_bounds(
    estimate: Estimate, format_value: Callable[[float | None], str] = format_rate
) -> str:
    """Format the interval of `estimate` as `low to high`, or as nothing if it is undefined."""
    if estimate["low"] is None:
        return ""
    return f"{format_value(estimate['low']).removesuffix('%')} to {format_value(estimate['high'])}"


def build_rate_cell(estimate: Estimate) -> Cell:
    """Return a cell with the percentage and the interval of `estimate`."""
    return Cell(format_rate(estimate["value"]), format_bounds(estimate))


def build_number_cell(estimate: Estimate) -> Cell:
    """Return a cell with the value and the interval of `estimate`, to three decimals."""
    return Cell(format_number(estimate["value"]), format_bounds(estimate, format_number))
