"""The gender-balance study of Albiero et al. (2020): `dvc repro studies/balance/dvc.yaml`."""
