# WAD's CIFAR-100 protocol, with the class ids in its authors' code.
method: wad
protocol:
  dataset: cifar100
  known_classes: [3, 42, 43, 88, 97, 15, 19, 21, 32, 39, 35, 63, 64, 66, 75, 37, 50, 65, 74, 80]
  class_count: 100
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
