# Each stage runs the script of its name in this directory, from the project's root.
vars:
  - ../params.yaml
  - path: PATH="$DVC_ROOT/.venv/bin:$PATH"
  # Outputs with biometric data or names. With `push: true`, DVC uploads them too.
  - private: &private {push: false}

stages:
  draw:
    foreach: ${drawings}
    do:
      wdir: ../../..
      cmd: ${path} python -m studies.balance.stages.draw ${key}
      params:
        - studies/balance/params.yaml: ["drawings.${key}"]
      deps: [studies/balance/stages/draw.py, faceveil/datasets/synthetic]
      outs:
        - data/balance/sources/${key}: *private

  prepare:
    foreach: ${datasets}
    do:
      wdir: ../../..
      cmd: ${path} python -m studies.balance.stages.prepare ${key}
      params:
        - studies/balance/params.yaml: ["datasets.${key}", split]
      deps: [studies/balance/stages/prepare.py, faceveil/datasets, faceveil/extraction/alignment,
        "${item.photos}", "${item.labels}"]
      outs:
        - data/balance/datasets/${key}: *private

  subsets:
    wdir: ../../..
    cmd: ${path} python -m studies.balance.stages.subsets
    params:
      - studies/balance/params.yaml: [datasets, train_sets, test_sets, validation_set, seeds, far, backbone, label_from]
    deps: [studies/balance/stages/subsets.py, faceveil/balance, data/balance/datasets, "${backbone.model}"]
    outs:
      - data/balance/subsets: *private

  train:
    matrix: &runs
      set: ${train_sets}
      loss: ${losses}
    wdir: ../../..
    cmd: ${path} ${launcher} -m studies.balance.stages.train ${item.set} ${item.loss}
    params:
      - studies/balance/params.yaml: [train_sets, validation_set, network, overrides, backbone]
    deps: [studies/balance/stages/train.py, faceveil/balance/training, data/balance/datasets, data/balance/subsets,
      "${backbone.model}"]
    outs:
      - models/balance/${item.set}/${item.loss}: *private

  evaluate:
    matrix: *runs
    wdir: ../../..
    cmd: ${path} python -m studies.balance.stages.evaluate ${item.set} ${item.loss}
    params:
      - studies/balance/params.yaml: [test_sets, far, backbone]
    deps: [studies/balance/stages/evaluate.py, faceveil/balance, data/balance/datasets, data/balance/subsets,
      "${backbone.model}", "models/balance/${item.set}/${item.loss}"]
    outs:
      - metrics/balance/${item.set}-${item.loss}.json: *private

  report:
    wdir: ../../..
    cmd: ${path} python -m studies.balance.stages.report
    params:
      - studies/balance/params.yaml: [train_sets, losses]
    deps: [studies/balance/stages/report.py, faceveil/balance, data/balance/subsets, metrics/balance]
    outs: [studies/balance/results.csv, studies/balance/report.html, studies/balance/paper]
