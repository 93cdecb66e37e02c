# The open-set methods on IOMatch's protocol. For CIFAR-100, give --set config=iomatch/cifar100-80.
config: iomatch/cifar10
methods: [supervised, fixmatch, t2t, openmatch, iomatch, osp, prosub, scomatch, bdmatch, paf, sieve]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
vary:
  labels_per_class: [4, 25]
