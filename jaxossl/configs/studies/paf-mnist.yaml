# The MNIST columns of PAF's comparison, over the methods that jaxossl has.
config: paf/mnist
methods: [supervised, pseudolabel, fixmatch, uda, uasd, ds3l, ccssl, t2t, t2t-no-pretrain, orca,
          orca-no-pretrain, openmatch, iomatch, osp, prosub, scomatch, bdmatch, openldn, opencos,
          csi, paf, wad, sieve]
mismatches: [0.3, 0.6]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: paf-cnn
orca.novel_classes: 4
orca-no-pretrain.novel_classes: 4
openldn.novel_classes: 4
scomatch.both_views: true
