modes:
- train
- eval
batch_sizes:
- 1
- 32
seq_len: null
optimizer: sgd
dtype: float32
autocast: null
device: cpu
jobs: null
profile:
  costs: measure
  threads: null
  warm_up: 1
  repeats: 3
solver:
  timeout: 5
  seed: 0
  name: glpk
reorder:
  enabled: true
  gap: 0.005
address:
  enabled: true
  gap: 0.001
remat_spill:
  enabled: true
  gap: 0.01
  levers:
  - remat
  - spill
  - joint
  savings:
  - 0.1
  - 0.25
  - 0.5
  - 0.75
  - 1.0
  spill_bytes_per_s: null
verify:
  enabled: true
  savings: []
  max_bytes: 1GiB
  max_step_s: 0.5
conf_digest: sha256-de9387fecec43e88
models:
  alexnet:
    torchvision: alexnet
  bert:
    transformers: roberta
    seq_len: 256
    options:
      vocab_size: 50265
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      intermediate_size: 3072
      max_position_embeddings: 514
      type_vocab_size: 1
  efficientnet:
    torchvision: efficientnet_b0
  gpt2:
    transformers: gpt2
    head: causal_lm
    seq_len: 1024
    options:
      vocab_size: 50257
      n_positions: 1024
      n_embd: 768
      n_layer: 12
      n_head: 12
  mnasnet:
    torchvision: mnasnet0_5
  mobilenet:
    torchvision: mobilenet_v2
    aliases:
    - mobilenet_v2
  resnet18:
    torchvision: resnet18
    aliases:
    - resnet
  resnet3d:
    torchvision: r3d_18
    inputs:
    - - batch
      - 3
      - 1
      - 112
      - 112
  resnet50:
    torchvision: resnet50
  transformer:
    factory: lowtide.zoo.networks:transformer
    options:
      d_model: 512
      nhead: 1
      num_encoder_layers: 1
      num_decoder_layers: 1
    inputs:
    - - 10
      - batch
      - 512
    - - 20
      - batch
      - 512
  vgg11:
    torchvision: vgg11
    aliases:
    - vgg
  vit:
    torchvision: vit_b_16
  xlmr:
    transformers: xlm-roberta
    seq_len: 256
    options:
      vocab_size: 250002
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      intermediate_size: 3072
      max_position_embeddings: 514
      type_vocab_size: 1
