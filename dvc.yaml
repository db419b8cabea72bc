# Each stage runs the script of its name in stages/.
vars:
  - run: PATH="$DVC_ROOT/.venv/bin:$PATH" python -m
  # Outputs with biometric data or names. With `push: true`, DVC uploads them too.
  - private: &private {push: false}

stages:
  draw:
    foreach: ${drawings}
    do:
      cmd: ${run} stages.draw ${key}
      params: ["drawings.${key}"]
      deps: [stages/draw.py, faceveil/datasets/synthetic]
      outs:
        - data/sources/${key}: *private

  download:
    foreach: ${downloads}
    do:
      cmd: ${run} stages.download ${item}
      deps: [stages/download.py]
      outs:
        - data/sources/${item}: *private

  backbone:
    foreach: ${backbones}
    do:
      cmd: ${run} stages.backbone ${key}
      deps: [stages/backbone.py, faceveil/extraction/backbones, "${item.model}"]
      outs:
        - data/backbones/${key}.onnx: *private

  prepare:
    foreach: ${datasets}
    do:
      cmd: ${run} stages.prepare ${key}
      params: ["datasets.${key}", attributes, split, protocol]
      deps: [stages/prepare.py, faceveil/datasets, "${item.photos}", "${item.labels}"]
      outs:
        - data/index/${key}.json: *private
        - data/listings/${key}.json: *private

  align:
    foreach: ${datasets}
    do:
      cmd: ${run} stages.align ${key}
      deps: [stages/align.py, faceveil/extraction/alignment, "data/listings/${key}.json"]
      outs:
        - data/crops/${key}.h5: *private

  extract:
    matrix:
      dataset: ${datasets}
      backbone: ${backbones}
    cmd: ${run} stages.extract ${item.dataset} ${item.backbone}
    params: ["backbones.${item.backbone}", mirror, protocol]
    deps: [stages/extract.py, faceveil/extraction/backbones, "data/backbones/${item.backbone}.onnx",
      "data/listings/${item.dataset}.json", "data/crops/${item.dataset}.h5"]
    outs:
      - data/templates/${item.backbone}/${item.dataset}.h5: *private

  templates:
    foreach: ${templates}
    do:
      cmd: ${run} stages.templates ${key}
      params: ["templates.${key}", attributes, split, protocol]
      deps: [stages/templates.py, faceveil/io, "${item.file}", "${item.labels}"]
      outs:
        - data/index/${key}.json: *private
        - data/templates/${item.backbone}/${key}.h5: *private

  unprotected:
    foreach: ${backbones}
    do:
      cmd: ${run} stages.unprotected ${key}
      params: &cohorts [datasets, templates, train_on, reference, attributes, bands, split, protocol]
      deps: [stages/unprotected.py, faceveil/evaluation, faceveil/attacks, data/index, "data/templates/${key}"]
      outs:
        - metrics/evaluations/${key}/unprotected.json: *private

  # Writes one file a method, so that a change reruns only the methods that it affects.
  configure:
    cmd: ${run} stages.configure
    params: [methods, alpha, beta, options, own_methods, seeds, select_by, protocol, {stages/configure.py: [methods]}]
    deps: [stages/configure.py, methods]
    outs:
      - data/methods: *private

  train:
    matrix: &heads
      backbone: ${backbones}
      method: ${methods}
    cmd: ${run} stages.train ${item.backbone} ${item.method}
    params: *cohorts
    deps: [stages/train.py, faceveil/methods, faceveil/evaluation, "data/methods/${item.method}.json",
      data/index, "data/templates/${item.backbone}"]
    outs:
      - models/${item.backbone}/${item.method}: *private

  evaluate:
    matrix: *heads
    cmd: ${run} stages.evaluate ${item.backbone} ${item.method}
    params: *cohorts
    deps: [stages/evaluate.py, faceveil/evaluation, faceveil/attacks, "data/methods/${item.method}.json",
      data/index, "data/templates/${item.backbone}", "models/${item.backbone}/${item.method}",
      "metrics/evaluations/${item.backbone}/unprotected.json"]
    outs:
      - data/protected/${item.backbone}/${item.method}: *private
      - metrics/evaluations/${item.backbone}/${item.method}.json: *private

  report:
    cmd: ${run} stages.report
    params: [backbones, methods]
    deps: [stages/report.py, faceveil/report, metrics/evaluations]
    outs: [metrics/report.html, metrics/results.csv]
    metrics:
      - metrics/summary.json: {cache: false}
    plots:
      - metrics/plots/det: {cache: false, x: log10_fmr, y: log10_fnmr}
      - metrics/plots/training: {cache: false, x: epoch, y: loss}

  paper:
    foreach: ${paper}
    do:
      cmd: ${run} stages.paper ${key}
      params: ["paper.${key}", backbones, methods, protocol]
      deps: [stages/paper.py, faceveil/report, metrics/evaluations]
      outs: ["metrics/paper/${key}"]
