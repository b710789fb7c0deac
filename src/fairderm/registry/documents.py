"""The card, page and account that are packaged with a run of the grid."""

import json
from typing import Any

import pandas as pd

from fairderm.errors import InputError
from fairderm.evaluation.results import read_predictions
from fairderm.inference.predictor import Predictor
from fairderm.registry.card import render_multiclass_card
from fairderm.registry.scoring import get_data_name, predict_rows
from fairderm.release.testing import describe_predictor
from fairderm.report.model.account import build_account
from fairderm.report.model.card import render_model_card
from fairderm.report.model.page import render_model_page
from fairderm.storage import FORMAT
from fairderm.study.cohorts import build_group_table
from fairderm.study.release_files import ACCOUNT_FILE, CARD_FILE, PAGE_FILE
from fairderm.study.selection import Selection, get_model_name
from fairderm.study.study import Study

NOISECROP_NOTE = "It segments the lesion and replaces the background with noise (NoiseCrop)."


def render_run_documents(
    study: Study, selection: Selection, predictor: Predictor
) -> dict[str, str]:
    """Return the documents of `predictor`, the run of `selection`, by file name.

    A two-class model gets the release model's card, page and account. Any other gets a card.
    """
    if len(predictor.classes) > 2:
        evaluation = study.load_evaluation(selection.record)
        return {CARD_FILE: render_multiclass_card(selection, predictor.run.description, evaluation)}
    account = build_run_account(study, selection, predictor)
    return {
        CARD_FILE: render_model_card(account),
        PAGE_FILE: render_model_page(account),
        ACCOUNT_FILE: json.dumps({"format": FORMAT, **account}, indent=1, ensure_ascii=False),
    }


def build_run_account(study: Study, selection: Selection, predictor: Predictor) -> dict[str, Any]:
    """Score the two-class `predictor` as it is served, on the test set of `selection`.

    Raises:
        InputError: The study's data no longer has any image of that test set.
    """
    record = selection.record
    stored = read_predictions(study.get_evaluation_directory(record), "test", selection.view)
    data_name = get_data_name(study, record)
    table = study.load_store(data_name).table
    groups = build_group_table(table, study.settings.sensitive)
    table = table[table["image"].isin(stored["image"])]
    if table.empty:
        raise InputError(
            f"No test image of {record.folder} is in the data set {data_name!r}. Check out the "
            "version of the study that trained it."
        )
    predictions = (
        table[["image", "cluster"]]
        .assign(
            diagnosis=table["label"],
            label=table["image"].map(dict(zip(stored["image"], stored["label"], strict=True))),
        )
        .join(predict_rows(study, predictor, data_name, table.index))
    )
    notes = [NOISECROP_NOTE] if selection.noisecrop else []
    if record.bias:
        notes.append(
            f"It was trained and tested on a trap set with bias {record.bias:g}, whose artifacts "
            "mislead on purpose."
        )
    description = describe_predictor(
        predictor, get_model_name(record.task), reason=selection.why, notes=notes
    )
    return build_account(
        description, predictions, groups.loc[table.index], pd.DataFrame(index=table.index)
    )
