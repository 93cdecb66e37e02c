# PAF as its description reads, on the published network and schedule. See docs/paf.md.
method: paf
backbone: paf-cnn
steps: paper
protocol:
  dataset: mnist
  known_classes: [0, 1, 2, 3, 4, 5]
  class_names: [zero, one, two, three, four, five, six, seven, eight, nine]
  labels_per_class: 10
  pool_size: 30000
  mismatch: 0.3
  image_size: 28
settings:
  paf:
    space: projection
    perturbation: jitter
    views: 1
    otsu_scale: linear
    muon: false
    glyph_views: false
