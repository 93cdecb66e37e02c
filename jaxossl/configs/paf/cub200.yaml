# CUB-200-2011 with its standard split. PAF states no more, so the known classes,
# the label budget, the pool and the pretrained backbone are our choice.
method: paf
backbone: timm/resnet50.a1_in1k
protocol:
  dataset: caltech_birds2011
  known_classes: 100
  class_count: 200
  labels_per_class: 10
  mismatch: 0.3
  image_size: 224
