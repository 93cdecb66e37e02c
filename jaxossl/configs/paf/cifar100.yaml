# PAF's CIFAR-100 protocol: the first 50 classes are known.
method: paf
protocol:
  dataset: cifar100
  known_classes: 50
  class_count: 100
  labels_per_class: 100
  pool_size: 20000
  mismatch: 0.3
  image_size: 32
