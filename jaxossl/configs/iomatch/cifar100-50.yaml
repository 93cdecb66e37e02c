# IOMatch's CIFAR-100 protocol with 50 known classes: those of the first 10 superclasses.
method: iomatch
protocol:
  dataset: cifar100
  known_classes: [0, 1, 3, 4, 5, 6, 7, 9, 10, 12, 14, 16, 17, 18, 20, 22, 24, 25, 28, 30, 32, 37,
                  39, 40, 42, 43, 51, 53, 54, 55, 57, 61, 62, 67, 68, 70, 72, 73, 76, 82, 83, 84,
                  86, 87, 88, 91, 92, 94, 95, 97]
  class_count: 100
  labels_per_class: 25
  unknown_count: 25000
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
