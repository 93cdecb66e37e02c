# IOMatch's CIFAR-100 protocol with 20 known classes: those of the first 4 superclasses.
method: iomatch
protocol:
  dataset: cifar100
  known_classes: [1, 4, 9, 10, 16, 28, 30, 32, 54, 55, 61, 62, 67, 70, 72, 73, 82, 91, 92, 95]
  class_count: 100
  labels_per_class: 25
  unknown_count: 40000
  image_size: 32
  test_outliers:
    - tfds:svhn_cropped:test
    - tfds:lsun/church_outdoor:train
    - gaussian
    - uniform
settings:  # as the authors of each publish them for CIFAR-100
  bdmatch: {rotation: true, weight_decay: 0.001}
  fixmatch: {weight_decay: 0.001}
  iomatch: {align: true, weight_decay: 0.001}
  openmatch: {consistency_weight: 1.0}
  prosub: {decay: 0.625, self_supervision_weight: 15, weight_decay: 0.001}
  scomatch: {both_views: true}
  uasd: {noise: 0}
