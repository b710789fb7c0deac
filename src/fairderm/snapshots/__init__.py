"""Versioned copies of a study's data sets, and detection of changes to their originals."""
