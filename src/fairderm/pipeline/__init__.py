"""The DVC stages, their jobs and executors, and the hyperparameter search."""
