"""Model versions: packaging, registration, promotion and serving."""

# Sets MLflow's environment variables before any module of this package imports MLflow.
import fairderm.tracking  # noqa: F401
