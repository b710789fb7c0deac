"""The tags of registered models and their versions in MLflow. They are stored formats."""

PRIVATE_TAG_PREFIX = "fairderm."
CONTENT_TAG = "fairderm.content"
"""On a version, its content hash. On a model, the hash that was last selected as `candidate`."""
NUMBER_TAG = "fairderm.number"
"""On a version: `NAME/NUMBER` in the ledger that it was created from."""
UPLOADED_TAG = "fairderm.uploaded"
"""On a version whose artifacts are the study's copy."""
PUBLISHED_TAG_PREFIX = "fairderm.published."
"""On a model, by content hash: the ledger's number of each version that the store has held."""
ALIAS_TAG_PREFIX = "fairderm.alias."
"""On a model, by alias: the ledger's state when it was last written to the store, as JSON."""
FORMAT_1_HISTORY_TAG_PREFIX = "fairderm.holders."
"""On a model of release 0.1, by alias: the version numbers that it has pointed at, as JSON."""
METRIC_TAGS = (
    "auc_weighted_val",
    "auc_val",
    "f1_val",
    "eopp1_val",
    "auc_test",
    "sensitivity_test",
    "specificity_test",
    "f1",
    "eopp1",
)
