"""The model to deploy: its data, its selection by cross-validation, and its test."""
