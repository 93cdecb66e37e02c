# PAF's Tiny ImageNet protocol: the first 100 classes, by sorted WordNet id, are known.
method: paf
protocol:
  dataset: tiny_imagenet
  test_split: validation
  known_classes: 100
  class_count: 200
  labels_per_class: 100
  pool_size: 40000
  mismatch: 0.3
  image_size: 32
