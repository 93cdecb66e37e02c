# WAD's CIFAR-100 results: mismatch 0.2 to 0.8 as in the paper, 0 and 1 as in its appendix.
config: wad/cifar100
methods: [supervised, ds3l, uasd, ccssl, t2t, t2t-no-pretrain, orca, orca-no-pretrain, wad]
mismatches: [0, 0.2, 0.4, 0.6, 0.8, 1]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
orca.novel_classes: 80
orca-no-pretrain.novel_classes: 80
uasd.noise: 0
