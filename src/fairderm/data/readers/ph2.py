"""Read PH2: one directory per case, and a pipe-delimited text table or a spreadsheet."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fairderm.data import diagnoses
from fairderm.data.columns import get_column, get_table_name
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.files import match_masks
from fairderm.data.source import Source
from fairderm.data.tables import read_text
from fairderm.data.values import map_codes
from fairderm.errors import InputError

TEXT_TABLE_FILE = "ph2_dataset.txt"
LABEL_BY_CODE = {"0": diagnoses.NEVUS, "1": diagnoses.NEVUS, "2": diagnoses.MELANOMA}
CODE_BY_COLUMN = {"Common Nevus": "0", "Atypical Nevus": "1", "Melanoma": "2"}


def read_layout(source: Source) -> Dataset | None:
    """Return PH2 from `source`, or None if the layout does not match.

    Raises:
        InputError: A row of the table is malformed, or does not have exactly one diagnosis.
    """
    files = [source.path.name] if source.path.is_file() else source.files
    text_file = next((file for file in files if file.lower().endswith(TEXT_TABLE_FILE)), None)
    metadata = (
        _read_text_table(source.root / text_file, source.encoding)
        if text_file
        else _read_spreadsheet(source)
    )
    if metadata is None:
        return None
    labels = map_codes(metadata, "diagnosis", LABEL_BY_CODE)
    dataset = build_dataset(source, metadata, image_column="name", labels=labels)
    # The unlisted bitmaps are masks of the lesion and of its colour regions.
    del dataset.problems["images_without_row"]
    mask_files = [file for file in source.files if file.lower().endswith("_lesion.bmp")]
    masks, _ = match_masks(source.root, dataset.table["image"].tolist(), mask_files)
    dataset.table["mask"] = [mask and str(mask) for mask in masks]
    return replace(
        dataset,
        layout="ph2",
        name="PH2",
        licence="research and education only, no redistribution",
        credit="Mendonça et al. (2013)",
        kind="dermoscopic",
    )


def _read_text_table(path: Path, encoding: str | None) -> pd.DataFrame:
    cases = {}
    for row_number, line in enumerate(read_text(path, encoding).splitlines(), 1):
        if match := re.match(r"\s*\|\|\s*(IMD\d+)\s*\|\|[^|]*\|\|([^|]*)\|", line, re.IGNORECASE):
            cases[row_number] = match[1], match[2].strip()
        elif "IMD" in line.upper():
            raise InputError(
                f"{path}, row {row_number}: expected || name || histology || diagnosis ||"
            )
    if not cases:
        raise InputError(f"{path} lists no cases. Copy it from the PH2 download again.")
    table = pd.DataFrame.from_dict(cases, orient="index", columns=["name", "diagnosis"])
    table.attrs["path"] = str(path)
    return table


def _read_spreadsheet(source: Source) -> pd.DataFrame | None:
    sheet = source.find_table("Image Name", *CODE_BY_COLUMN)
    if sheet is None:
        return None
    one_hot = pd.DataFrame(
        {code: get_column(sheet, header).notna() for header, code in CODE_BY_COLUMN.items()}
    )
    is_invalid = one_hot.sum(axis=1) != 1
    if is_invalid.any():
        raise InputError(
            f"{get_table_name(sheet)}, row {one_hot.index[is_invalid][0]}: exactly one of "
            f"{', '.join(CODE_BY_COLUMN)} must be filled in."
        )
    table = pd.DataFrame(
        {"name": get_column(sheet, "Image Name"), "diagnosis": one_hot.idxmax(axis=1)}
    )
    table.attrs["path"] = get_table_name(sheet)
    return table
