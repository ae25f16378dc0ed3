# Every setting of the pipeline; docs/reference/settings.md explains them. `dvc exp run` composes this folder into params.yaml.
defaults:
  - open_groups # so that the pipeline, and not Hydra, answers a mistyped key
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
clip: false # the gradients' norm, as a Trainer does
device: cpu
ranks: 1 # data-parallel; the batch size and all memory are per rank
shard: false # the ranks use fully_shard, in place of DDP
link_rate: null # GB/s between ranks; null is 1 on cpu, and 50 on cuda
jobs: null # cases at once within a stage, except while timing; null is one for each core

profile:
  costs: measure # or estimate: no kernel runs
  threads: null
  warm_up: 1
  repeats: 3
  max_case_s: 30 # the dearest operators that are left after this are estimated from the measured ones
  max_operator_s: 2 # so is one that is expected to take longer
  max_operator_bytes: 2GiB # or has larger operands

solver:
  method: search # or ilp: Pyomo's models alone, from eager's order
  timeout: 1.5 # seconds' worth of work for each solve, and for each point of a sweep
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
  levers: [remat, spill, joint, tiles] # and offload, which lets state stay away between steps
  savings: [0.1, 0.25, 0.5, 0.75, 1.0] # shares of the reordered peak
  spill_bytes_per_s: null # null is the profile's rate; 16e9 is MODeL's

verify:
  enabled: true
  savings: [] # whose plans also run, beside the reordered one
  deepest: true # also run the plan that recomputes or spills to the highest target
  max_bytes: null # a case that eager needs more for is not run; null is 1GiB on the CPU, and 70% of a GPU
  max_step_s: 0.75
  allocator: null # profile PyTorch's allocator, its memory and its time; null is on for CUDA

breakdown: # regular expressions, for an operator's type or its module's path
  include: []
  exclude: []

compare:
  models: [resnet18] # those of the selected models that run beside their peers
  mode: train
  batch_size: 8
  methods: [eager, checkpoint, compile, lowtide]
  budget: [null, min]
  spill: false
  backend: inductor
  dynamic: false
  activation_memory_budget: null
  steps: 5

report:
  draw: null # dot, svg, png or pdf: also draw each graph with Graphviz
  trace: false # also export each reordered plan as a Chrome trace

# Worked out when this folder is composed.
model_files: ${model_files:${oc.select:models,{}}} # an edit to one of these reruns its model
compared: ${compared:${model_files},${compare.models}}
conf_digest: ${conf_digest:} # lets `dvc repro` notice an edit to this folder
