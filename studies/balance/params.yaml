# Paths start from the project's root. See docs/how-to/balance.md.
datasets:
  drawn:
    photos: data/balance/sources/drawn/images
    labels: data/balance/sources/drawn/labels.csv
# Each training set, with its schedule: vggface2 or ms1mv2 as in the paper, or cpu.
train_sets:
  drawn: cpu
test_sets: [drawn]
validation_set: drawn
# This applies to a dataset that has more than one of those roles.
split:
  test: 0.25
  validation: 0.15
  seed: 0

# small, iresnet18, iresnet50 or iresnet100. `head` is the quick mode, on the embeddings of `backbone`.
network: small
losses: [softmax, combined-margin, triplet]
# It takes three or more to tell which differences are real.
seeds: [0]
# Any of steps, batch and learning_rate, in the place of the schedule's.
overrides: {}
far: 0.001

backbone:
  model: models/drawn.onnx
# A labelled dataset. With `backbone`, it labels the training sets that have no gender.
label_from: null
# For several GPUs: torchrun --standalone --nproc-per-node gpu
launcher: python

drawings:
  drawn:
    people: 1000
    photos_each: 5
    seed: 1
