"""The paths that a study owns, relative to its root. Readers never take them for source data."""

SNAPSHOT_DIRECTORY = "data/snapshot"
DATA_DVC_FILE = "data.dvc"
EXTRA_DVC_FILE = "extra.dvc"
SOURCES_FILE = ".sources.local.json"
OWNED_PATHS = (
    "params.yaml",
    "dvc.yaml",
    "dvc.lock",
    ".dvc",
    DATA_DVC_FILE,
    EXTRA_DVC_FILE,
    SOURCES_FILE,
    SNAPSHOT_DIRECTORY,
    ".study-id",
    "registry",
    "outputs",
    "reports",
    ".scratch",
    "mlruns",
    "mlflow.db",
    "dvc_plots",
)
