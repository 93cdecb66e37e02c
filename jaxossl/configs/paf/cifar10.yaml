# PAF's CIFAR-10 protocol: the six animals are known.
method: paf
protocol:
  dataset: cifar10
  known_classes: [bird, cat, deer, dog, frog, horse]
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  labels_per_class: 400
  pool_size: 20000
  mismatch: 0.3
  image_size: 32
