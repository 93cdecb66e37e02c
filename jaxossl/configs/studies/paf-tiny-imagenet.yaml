# The Tiny ImageNet columns of PAF's comparison, over the methods that jaxossl has.
config: paf/tiny-imagenet
methods: [supervised, pseudolabel, fixmatch, uda, uasd, ds3l, ccssl, t2t, t2t-no-pretrain, orca,
          orca-no-pretrain, openmatch, iomatch, osp, prosub, scomatch, bdmatch, openldn, opencos,
          csi, paf, wad, sieve]
mismatches: [0.3, 0.6]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
orca.novel_classes: 100
orca-no-pretrain.novel_classes: 100
openldn.novel_classes: 100
scomatch.both_views: true
wad.round_steps: 2000
wad.teacher_epochs: 2000
