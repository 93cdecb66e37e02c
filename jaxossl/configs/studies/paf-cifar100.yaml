# The CIFAR-100 columns of PAF's comparison, over the methods that jaxossl has.
config: paf/cifar100
methods: [supervised, pseudolabel, fixmatch, uda, uasd, ds3l, ccssl, t2t, t2t-no-pretrain, orca,
          orca-no-pretrain, openmatch, iomatch, osp, prosub, scomatch, bdmatch, openldn, opencos,
          csi, paf, wad, sieve]
mismatches: [0.3, 0.6]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
orca.novel_classes: 50
orca-no-pretrain.novel_classes: 50
openldn.novel_classes: 50
# The settings that the authors publish for CIFAR-100.
bdmatch.rotation: true
bdmatch.weight_decay: 0.001
fixmatch.weight_decay: 0.001
iomatch.align: true
iomatch.weight_decay: 0.001
openmatch.consistency_weight: 1.0
prosub.decay: 0.625
prosub.self_supervision_weight: 15
prosub.weight_decay: 0.001
scomatch.both_views: true
uasd.noise: 0
wad.round_steps: 2000
wad.teacher_epochs: 2000
