# Every setting of the pipeline; docs/pipeline.md explains them. `dvc exp run` composes this folder into params.yaml.
defaults:
  - _self_
  - model: []
  - solver: glpk
  - suite: full

modes: [train, eval]
batch_sizes: [1, 32]
seq_len: null # null is each model's own
optimizer: sgd
dtype: float32
autocast: null
device: cpu
jobs: null # cases at once within a stage, except while timing; null is one for each core

profile:
  costs: measure # or estimate: no kernel runs
  threads: null
  warm_up: 1
  repeats: 3

solver:
  timeout: 5 # seconds for each solve; most stop sooner
  seed: 0

reorder:
  enabled: true
  gap: 0.005

address:
  enabled: true
  gap: 0.001

remat_spill:
  enabled: true
  gap: 0.01
  levers: [remat, spill, joint]
  savings: [0.1, 0.25, 0.5, 0.75, 1.0] # shares of the reordered peak
  spill_bytes_per_s: null # null is the profile's rate; 16e9 is MODeL's

verify:
  enabled: true
  savings: [] # whose plans also run, beside the reordered one
  max_bytes: 1GiB # a case that eager needs more for is not run
  max_step_s: 0.5

conf_digest: ${conf_digest:} # lets `dvc repro` notice an edit to this folder
