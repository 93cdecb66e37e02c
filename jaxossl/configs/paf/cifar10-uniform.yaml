# All of CIFAR-10 is known, and 10,000 images of uniform noise join the pool.
method: paf
protocol:
  dataset: cifar10
  known_classes: 10
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  labels_per_class: 400
  unknown_count: 10000
  unknown_sources: [uniform]
  image_size: 32
