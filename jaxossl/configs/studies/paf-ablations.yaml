# PAF's ablations.
config: paf/cifar100
methods:
  - supervised
  - paf
  - {name: no filtering, method: paf, filter: false}
  - {name: no separate heads, method: paf, shared_head: true}
  - {name: no consistency loss, method: paf, consistency_weight: 0}
  - {name: no rotation loss, method: paf, rotation_weight: 0}
  - {name: filtering by confidence, method: paf, statistic: confidence_variance}
mismatches: [0.3]
seeds: [0, 1, 2]
steps: paper
recipe: paper
backbone: wrn-28-2
