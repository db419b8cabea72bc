# The angular head's weights on its two privacy terms.
alpha: 20
beta: 1

# The methods to run, built-in or custom. For the baselines too, set this to the list below it.
methods: [veil, angular]
every_method: [veil, angular-beta0, ive, multi-ive, pe-miu, leace, random-projection, angular]
# The options of each method. See docs/reference/methods.md.
options:
  veil:
    budget: null
    hide: [gender]
  angular:
    epochs: 100
  angular-beta0:
    method: angular
    beta: 0
  ive:
    most: 500
  multi-ive:
    transforms: [pca, ica]
    locked: [0, 3, 5]
  pe-miu:
    blocks: [16, 32, 64]
  leace: {}
  random-projection:
    seed: 0
# Custom methods: `mine: {rank: 32}` defines `mine` as methods/mine.py with those options. List it in `methods` too.
own_methods: {}
# Each stochastic method is trained with each seed. Testing its differences needs several, such as [0, 1, 2].
seeds: [0]
# Model selection uses the `strongest` of the audit's fast attackers, or Rezgui et al.'s classifiers with `paper`.
select_by: strongest
# `rezgui` follows that paper wherever it differs from the settings here. See docs/reference/papers.md.
protocol: faceveil

# The attributes whose leakage is measured, and the bin edges of numeric ones, as in age: [30, 50].
attributes: [gender, complexion]
bands: {}

# `labels` is a file, or a directory with LFW's lists and pairs. Paths outside this project must be absolute.
datasets:
  drawn:
    photos: data/sources/drawn/images
    labels: data/sources/drawn/labels.csv
# Templates without photos. See docs/how-to/own-data.md.
templates: {}
# One head for each entry: a dataset, or several joined by +. Every dataset is tested.
train_on: [drawn]
# Auxiliary data: other subjects' datasets or templates, on which veil and the attackers train. It is never tested.
# [fairface] downloads FairFace (CC BY 4.0), and embeds it with each backbone.
reference: []
split:
  test: 0.5
  validation: 0.25
  seed: 0

backbones:
  drawn:
    model: models/drawn.onnx
    licence: MIT; trained on drawn faces only
# Average the embeddings of each crop and its horizontal flip.
mirror: false
# The address of a Dask scheduler, to align and extract on a cluster.
scheduler: null

# Figures and tables for a paper, by a column's width in millimetres: `ieee: 89` writes metrics/paper/ieee.
paper: {}

# The downloads and synthetic datasets that the pipeline writes to data/sources.
drawings:
  drawn:
    people: 800
    photos_each: 4
    seed: 0
downloads: []
