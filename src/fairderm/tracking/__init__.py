"""MLflow tracking: the store, the mirror of a study's runs, live curves and the UI."""

import os

# MLflow reads these variables at import time. Server subprocesses inherit them.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")  # Disables the download of LLM prices.
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The default takes minutes to fail.
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_LOG_UV_FILES", "false")  # A model has its own requirements.
os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")
