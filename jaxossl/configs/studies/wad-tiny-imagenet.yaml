# Table 5 of WAD's appendix.
config: wad/tiny-imagenet
methods: [supervised, openldn, openmatch, opencos, csi, ds3l, uasd, ccssl, orca, t2t, wad]
mismatches: [0, 0.2, 0.4, 0.6, 0.8]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
orca.novel_classes: 180
openldn.novel_classes: 180
