method: sieve
backbone: small-2
frozen: false
image_size: 8
steps: 60
images: null
minutes: null
batch_scale: 0.125
optimizer: method
fine_tune_rate: 3.0e-05
mirror: false
turns: predict
kernels: null
seed: 0
compare: false
checkpoint_seconds: 1000.0
protocol: null
settings:
  sieve:
    batch_size: null
    unlabeled_batch_size: 256
    turn_batch_size: 128
    rate: 0.02
    warm_up: 0.08
    threshold: 0.9
    temperature: 0.3
    unlabeled_weight: 2.0
run:
  format: 1
  versions:
    jaxossl: 0.2.0
    jax: 0.10.2
    flax: 0.12.8
    optax: 0.2.9
    numpy: 2.4.6
  devices: 1 × cpu
  arithmetic: float32
  split:
    labeled: 5563fdab4470f8222540b3f248324e9c4041ffa345193a49a6d1cfd2c8dc9daa
    pool: 0e7f418585a91b13eaa57a42a11f230528b01b14cca1ef38f8cdedef335858f0
    test: null
    declared unknown: 4f53cda18c2baa0c0354bb5f9a3ecbe5ed12ab4d8e11ba873c2f11161202b945
  chosen:
  - frozen
  - image_size
  - optimizer
  - mirror
  - turns
  paper_schedule: false
