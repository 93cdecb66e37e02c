# PAF as its description reads, on the published network and schedule. See docs/paf.md.
method: paf
backbone: wrn-28-2
steps: paper
protocol:
  dataset: cifar10
  known_classes: [bird, cat, deer, dog, frog, horse]
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  labels_per_class: 400
  pool_size: 20000
  mismatch: 0.3
  image_size: 32
settings:
  paf:
    space: projection
    perturbation: jitter
    views: 1
    otsu_scale: linear
    muon: false
    glyph_views: false
