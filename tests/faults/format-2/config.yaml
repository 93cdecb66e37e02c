method: supervised
backbone: small-2
frozen: false
image_size: 8
steps: 150
images: null
minutes: null
batch_scale: 1.0
optimizer: method
fine_tune_rate: 3.0e-05
mirror: false
turns: predict
seed: 0
compare: false
checkpoint_seconds: 1000.0
protocol: null
settings:
  supervised:
    batch_size: 32
    rate: 0.02
    strong_views: false
run:
  format: 2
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
    pool: 50d06a67e368b47dd7de5d93bd4a30b4d6fd487987ceba7177a8f37a8c80377d
    test: f316ef6212df0b3873cc4af94d1c193a6ca896aa3607cb78a1b4f8cd35587684
    declared unknown: 4f53cda18c2baa0c0354bb5f9a3ecbe5ed12ab4d8e11ba873c2f11161202b945
  chosen:
  - frozen
  - image_size
  - batch_scale
  - optimizer
  - mirror
  - turns
  paper_schedule: false
