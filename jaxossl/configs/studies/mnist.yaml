# Every method on one short, equal budget, which a CPU can afford.
config: paf/mnist
methods:
  - supervised
  # A control: the labels alone, under the weak view that the baselines give them.
  - {name: supervised with weak views, method: supervised, strong_views: false}
  - sieve
  - paf
  - wad
  - pseudolabel
  - fixmatch
  - uda
  - uasd
  - ds3l
  - ccssl
  - t2t
  - t2t-no-pretrain
  - orca
  - orca-no-pretrain
  - openmatch
  - iomatch
  - osp
  - prosub
  - scomatch
  - bdmatch
  - openldn
  - opencos
  - csi
mismatches: [0.3, 0.6]
seeds: [0]
images: 150000
backbone: small-16
recipe: shared
optimizer: muon  # the papers' optimisers need far longer schedules
pool_size: 6000
csi.views: 2
orca.novel_classes: 4
orca-no-pretrain.novel_classes: 4
openldn.novel_classes: 4
scomatch.both_views: true
