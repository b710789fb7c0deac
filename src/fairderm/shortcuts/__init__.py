"""Shortcut tests that need only a model's predictions, and so serve any model."""
