"""The schema of `params.yaml`, its profiles and its validation."""
