# OpenMatch's CIFAR-10 protocol: the six animals are known, and all other training images are the pool.
method: openmatch
protocol:
  dataset: cifar10
  known_classes: [bird, cat, deer, dog, frog, horse]
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  labels_per_class: 50
  unknown_count: 20000
  image_size: 32
  test_outliers:
    - tfds:svhn_cropped:test
    - tfds:lsun/church_outdoor:train
    - tfds:cifar100:test
    - tfds:tiny_imagenet:validation
