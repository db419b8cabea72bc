# DVC cannot pull a pipeline that has never run, and warns about it in every experiment. So .dvcignore here hides the
# study's stages until this file starts them for the first time.
stages:
  study:
    cmd:
      - rm -f .dvcignore
      - PATH="$DVC_ROOT/.venv/bin:$PATH" python -m dvc repro stages/dvc.yaml
