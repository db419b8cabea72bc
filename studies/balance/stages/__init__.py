"""One script for each stage of the dvc.yaml in this directory."""
