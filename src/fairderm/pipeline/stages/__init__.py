"""The pipeline's stages. `dvc.yaml` calls each module's `run_stage` through `fairderm stage`."""
