# WAD's CIFAR-10 protocol: two known classes, and a pool that grows with the mismatch.
method: wad
protocol:
  dataset: cifar10
  known_classes: [airplane, automobile]
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  label_share: 0.08
  mismatch: 0.6
  image_size: 32
settings:
  wad:  # as published; the method's own defaults suit short runs
    batch_size: 32
    muon: false
    views: paper
    whiten: true
    average: 0
    warm_start: false
