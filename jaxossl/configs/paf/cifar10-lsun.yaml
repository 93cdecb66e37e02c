# All of CIFAR-10 is known, and 10,000 LSUN images join the pool. TFDS lacks LSUN's test set,
# so they come from two scenes; set unknown_sources to a folder to use other LSUN images.
method: paf
protocol:
  dataset: cifar10
  known_classes: 10
  class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  labels_per_class: 400
  unknown_count: 10000
  unknown_sources: ["tfds:lsun/church_outdoor:train", "tfds:lsun/classroom:train"]
  image_size: 32
