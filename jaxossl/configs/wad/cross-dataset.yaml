# WAD's cross-dataset protocol: CIFAR-10's animals are known, and unknown images are drawn
# uniformly from four other data sets (a download of over 35 GB).
method: wad
protocol:
  dataset: cifar10
  known_classes: [bird, cat, deer, dog, frog, horse]
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  label_share: 0.08
  mismatch: 0.6
  image_size: 32
  unknown_sources:
    - tfds:cifar100:train
    - tfds:oxford_flowers102:all
    - tfds:food101:train
    - tfds:places365_small:train
settings:
  wad:  # as published; the method's own defaults suit short runs
    batch_size: 32
    muon: false
    views: paper
    whiten: true
    average: 0
    warm_start: false
