# OpenMatch's CIFAR-100 protocol with 80 known classes: those of the first 16 superclasses.
method: openmatch
protocol:
  dataset: cifar100
  known_classes: [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
                  25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 37, 38, 39, 40, 42, 43, 44, 45, 46,
                  49, 51, 53, 54, 55, 57, 60, 61, 62, 63, 64, 66, 67, 68, 70, 71, 72, 73, 75, 76,
                  77, 78, 79, 82, 83, 84, 86, 87, 88, 91, 92, 93, 94, 95, 97, 98, 99]
  class_count: 100
  labels_per_class: 50
  unknown_count: 10000
  image_size: 32
  test_outliers:
    - tfds:svhn_cropped:test
    - tfds:lsun/church_outdoor:train
    - tfds:cifar10:test
    - tfds:tiny_imagenet:validation
settings:  # as the authors of each publish them for CIFAR-100
  bdmatch: {rotation: true, weight_decay: 0.001}
  fixmatch: {weight_decay: 0.001}
  iomatch: {align: true, weight_decay: 0.001}
  openmatch: {consistency_weight: 1.0}
  prosub: {decay: 0.625, self_supervision_weight: 15, weight_decay: 0.001}
  scomatch: {both_views: true}
  uasd: {noise: 0}
