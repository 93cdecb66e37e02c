# WAD's Tiny ImageNet protocol. The paper does not name its 20 classes; we take the first.
method: wad
protocol:
  dataset: tiny_imagenet
  test_split: validation
  known_classes: 20
  class_count: 200
  label_share: 0.08
  mismatch: 0.6
  image_size: 32
