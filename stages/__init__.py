"""One script for each stage of dvc.yaml. Run one from the project's root: `python -m stages.NAME ARGUMENT...`."""
