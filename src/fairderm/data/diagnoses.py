"""Canonical diagnosis labels, to which each public data set's codes are mapped."""

MELANOMA = "melanoma"
NEVUS = "nevus"
BENIGN_KERATOSIS = "benign keratosis"
ACTINIC_KERATOSIS = "actinic keratosis"
BASAL_CELL_CARCINOMA = "basal cell carcinoma"
SQUAMOUS_CELL_CARCINOMA = "squamous cell carcinoma"
DERMATOFIBROMA = "dermatofibroma"
VASCULAR_LESION = "vascular lesion"
# For data sets that state only whether a lesion is malignant.
BENIGN = "benign"
MALIGNANT = "malignant"
LABEL_BY_MALIGNANCY = {"0": BENIGN, "false": BENIGN, "1": MALIGNANT, "true": MALIGNANT}
