# WAD's Tiny ImageNet protocol. The paper does not name its 20 classes; we take the first.
method: wad
protocol:
  dataset: tiny_imagenet
  test_split: validation
  known_classes: 20
  class_count: 200
  label_share: 0.08
  mismatch: 0.6
  image_size: 32
settings:
  wad:  # as published; the method's own defaults suit short runs
    batch_size: 32
    muon: false
    views: paper
    whiten: false
    average: 0
    warm_start: false
    teacher_epochs: 2000
    round_steps: 2000
