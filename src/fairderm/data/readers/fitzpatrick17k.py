"""Read Fitzpatrick17k: clinical images of 114 conditions, with skin types."""

from dataclasses import replace

from fairderm.data.columns import find_column, get_column
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.files import is_image, is_mask, locate_files
from fairderm.data.source import Source
from fairderm.data.values import normalize_codes


def read_layout(source: Source) -> Dataset | None:
    """Return Fitzpatrick17k from `source`, or None if the layout does not match."""
    metadata = source.find_table("md5hash", "label", "nine_partition_label")
    if metadata is None:
        return None
    # Files are named after their MD5 hash, often without a suffix, or after their URL.
    candidates = [
        file
        for file in source.files
        if (is_image(file) and not is_mask(file)) or "." not in file[-6:]
    ]
    files: list[str | None] = [None] * len(metadata)
    for header in ("md5hash", "url_alphanum"):
        if find_column(metadata, header):
            names = get_column(metadata, header).fillna("").tolist()
            matches = locate_files(names, candidates, source.root)
            files = [file or match for file, match in zip(files, matches, strict=True)]
    dataset = build_dataset(
        source,
        metadata,
        image_column="md5hash",
        labels=normalize_codes(get_column(metadata, "label")).map(str.lower, na_action="ignore"),
        files=files,
        skin_tone=find_column(metadata, "fitzpatrick_scale", "fitzpatrick"),
    )
    return replace(
        dataset,
        layout="fitzpatrick17k",
        name="Fitzpatrick17k",
        licence="CC BY-NC-SA 3.0",
        credit="Groh et al. (2021)",
        kind="clinical",
    )
