"""The ROC curve and the calibration plot, as SVG."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fairderm.report.model.blocks import Account
from fairderm.report.plotting import BLUE, GRAY, VERMILION, create_figure, render_svg

HEIGHT_INCHES, WIDTH_INCHES = 2.5, 2.7


def plot_roc_curve(account: Account) -> str:
    """Plot the ROC curve of `account`, with the deployed operating point and its intervals."""
    sensitivity, specificity = (account["overall"][name] for name in ("sensitivity", "specificity"))
    with create_figure(HEIGHT_INCHES, WIDTH_INCHES) as figure:
        axes = _add_unit_axes(figure, "1 − specificity", "Sensitivity")
        axes.plot(account["roc"]["fpr"], account["roc"]["tpr"], color=BLUE)
        if sensitivity["value"] is not None and specificity["value"] is not None:
            x, y = 1 - specificity["value"], sensitivity["value"]
            axes.hlines(y, 1 - specificity["high"], 1 - specificity["low"], VERMILION, zorder=3)
            axes.vlines(x, sensitivity["low"], sensitivity["high"], VERMILION, zorder=3)
            axes.plot(x, y, "o", color=VERMILION, zorder=3, label="Operating point")
            axes.legend(loc="lower right", handletextpad=0)
        return render_svg(figure, has_phantoms=False)


def plot_calibration(account: Account) -> str:
    """Plot the observed against the predicted fraction of positives in each bin of `account`."""
    probabilities, values, lows, highs = (
        [calibration_bin[key] for calibration_bin in account["calibration"]]
        for key in ("probability", "value", "low", "high")
    )
    with create_figure(HEIGHT_INCHES, WIDTH_INCHES) as figure:
        axes = _add_unit_axes(figure, "Predicted probability", "Observed positive")
        axes.vlines(probabilities, lows, highs, BLUE, linewidth=1)
        axes.plot(probabilities, values, "o", color=BLUE, markersize=4)
        return render_svg(figure, has_phantoms=False)


def _add_unit_axes(figure: Figure, x_label: str, y_label: str) -> Axes:
    """Add axes from 0% to 100% with a diagonal to `figure`."""
    axes = figure.add_subplot(
        xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02)
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks([0, 0.25, 0.5, 0.75, 1])
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.plot([0, 1], [0, 1], color=GRAY, linewidth=0.8, linestyle="--")
    return axes
