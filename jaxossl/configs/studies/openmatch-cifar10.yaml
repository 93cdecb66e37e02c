# The open-set methods on OpenMatch's protocol. For CIFAR-100, give --set config=openmatch/cifar100-80.
config: openmatch/cifar10
methods: [supervised, fixmatch, t2t, openmatch, iomatch, osp, prosub, scomatch, bdmatch, paf, sieve]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
vary:
  labels_per_class: [25, 50]
