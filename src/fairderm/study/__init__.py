"""A study's paths and lock, records, cohorts, conditions and model selection."""
