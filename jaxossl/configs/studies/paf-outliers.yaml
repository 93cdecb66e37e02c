# PAF's outside images, as in paf/cifar10-lsun and its three siblings. Compare the pool's AUROC.
config: paf/cifar10-gaussian
methods: [supervised, t2t, openmatch, iomatch, paf, sieve]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
vary:
  unknown_sources:
    - gaussian
    - uniform
    - tfds:tiny_imagenet:validation
    - ["tfds:lsun/church_outdoor:train", "tfds:lsun/classroom:train"]
