# Not from the paper: PAF's MNIST classes and labels, with a pool small enough for a CPU.
method: wad
protocol:
  dataset: mnist
  known_classes: [0, 1, 2, 3, 4, 5]
  class_names: [zero, one, two, three, four, five, six, seven, eight, nine]
  labels_per_class: 10
  pool_size: 10000
  mismatch: 0.3
  image_size: 28
