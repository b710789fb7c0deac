"""The order of a model's classes: with two, every metric treats the second as positive."""

from fairderm.errors import InputError

POSITIVE_CLASS_NAMES = ("melanoma", "mel", "malignant", "cancer", "positive", "1")


def order_classes(classes: list[str], positive: str | None = None) -> list[int]:
    """Return the indices of `classes` in fairderm's order.

    Args:
        classes: The names of a model's outputs.
        positive: With two classes, the positive one. The default is the second, unless the first
            is in `POSITIVE_CLASS_NAMES`.

    Raises:
        InputError: `classes` has a repeated name or fewer than two, or lacks `positive`.
    """
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise InputError(f"--classes needs two or more different names, not {classes}.")
    if positive and (len(classes) > 2 or positive not in classes):
        raise InputError(
            f"--positive must be one of two classes, but it is {positive!r} and --classes is "
            f"{classes}."
        )
    is_first = classes[0] == positive if positive else classes[0].casefold() in POSITIVE_CLASS_NAMES
    return [1, 0] if len(classes) == 2 and is_first else list(range(len(classes)))
