profile:
  costs: measure
  threads: null
  warm_up: 1
  repeats: 3
  max_case_s: 30
  max_operator_s: 2
  max_operator_bytes: 2GiB
solver:
  method: search
  timeout: 1.5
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
  - tiles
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
  deepest: true
  max_bytes: null
  max_step_s: 0.75
  allocator: null
breakdown:
  include: []
  exclude: []
compare:
  models:
  - resnet18
  mode: train
  batch_size: 8
  methods:
  - eager
  - checkpoint
  - compile
  - lowtide
  budget:
  - null
  - min
  spill: false
  backend: inductor
  dynamic: false
  activation_memory_budget: null
  steps: 5
report:
  draw: null
  trace: false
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
clip: false
device: cpu
ranks: 1
shard: false
link_rate: null
jobs: null
model_files:
  alexnet: stages/__init__.py
  bert: stages/__init__.py
  conformer: src/lowtide/zoo/networks.py
  deeplab: stages/__init__.py
  efficientnet: stages/__init__.py
  emformer: src/lowtide/zoo/networks.py
  googlenet: stages/__init__.py
  gpt2: stages/__init__.py
  inception: stages/__init__.py
  llama-3_1-8b: stages/__init__.py
  llama-3_2-1b: stages/__init__.py
  llama: stages/__init__.py
  mnasnet: stages/__init__.py
  mobilenet: stages/__init__.py
  mobilenetv1: src/lowtide/zoo/networks.py
  opt-125m: stages/__init__.py
  opt-13b: stages/__init__.py
  opt-1_3b: stages/__init__.py
  opt-2_7b: stages/__init__.py
  opt-30b: stages/__init__.py
  opt-350m: stages/__init__.py
  opt-66b: stages/__init__.py
  opt-6_7b: stages/__init__.py
  qwen3-0_6b: stages/__init__.py
  raft: stages/__init__.py
  resnet101: stages/__init__.py
  resnet152: stages/__init__.py
  resnet18: stages/__init__.py
  resnet3d: stages/__init__.py
  resnet50: stages/__init__.py
  squeezenet: stages/__init__.py
  ssd: src/lowtide/zoo/networks.py
  swin: stages/__init__.py
  transformer: src/lowtide/zoo/networks.py
  transformer_dflt: src/lowtide/zoo/networks.py
  vgg11: stages/__init__.py
  vgg16: stages/__init__.py
  vgg19: stages/__init__.py
  vit: stages/__init__.py
  xlmr: stages/__init__.py
compared:
  resnet18: stages/__init__.py
conf_digest: sha256-7d85a207108f4f58
models:
  alexnet:
    torchvision: alexnet
  bert:
    transformers: roberta
    head: none
    seq_len: 256
    options:
      vocab_size: 50265
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      intermediate_size: 3072
      max_position_embeddings: 514
      type_vocab_size: 1
  conformer:
    factory: lowtide.zoo.networks:conformer
    requires:
    - torchaudio
    options:
      input_dim: 80
      num_heads: 4
      ffn_dim: 128
      num_layers: 4
      depthwise_conv_kernel_size: 31
    inputs:
    - - batch
      - 400
      - 80
  deeplab:
    torchvision: deeplabv3_resnet50
    min_train_batch: 2
  efficientnet:
    torchvision: efficientnet_b0
  emformer:
    factory: lowtide.zoo.networks:emformer
    requires:
    - torchaudio
    options:
      input_dim: 512
      num_heads: 8
      ffn_dim: 2048
      num_layers: 20
      segment_length: 4
      right_context_length: 1
    inputs:
    - - batch
      - 400
      - 512
  googlenet:
    torchvision: googlenet
    options:
      init_weights: true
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
  inception:
    torchvision: inception_v3
    options:
      init_weights: true
    inputs:
    - - batch
      - 3
      - 299
      - 299
    min_train_batch: 2
  llama-3_1-8b:
    aliases:
    - llama-3.1-8b
    - Llama-3.1-8B
    transformers: llama
    head: causal_lm
    seq_len: 2048
    options:
      vocab_size: 128256
      hidden_size: 4096
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
      intermediate_size: 14336
      max_position_embeddings: 131072
  llama-3_2-1b:
    aliases:
    - llama-3.2-1b
    - Llama-3.2-1B
    transformers: llama
    head: causal_lm
    seq_len: 2048
    options:
      vocab_size: 128256
      hidden_size: 2048
      num_hidden_layers: 16
      num_attention_heads: 32
      num_key_value_heads: 8
      intermediate_size: 8192
      max_position_embeddings: 131072
      tie_word_embeddings: true
  llama:
    transformers: llama
    head: causal_lm
    seq_len: 2048
    options:
      vocab_size: 32000
      hidden_size: 4096
      num_hidden_layers: 32
      num_attention_heads: 32
      intermediate_size: 11008
      max_position_embeddings: 4096
      attn_implementation: sdpa
  mnasnet:
    torchvision: mnasnet0_5
  mobilenet:
    torchvision: mobilenet_v2
    aliases:
    - mobilenet_v2
  mobilenetv1:
    factory: lowtide.zoo.networks:mobilenet_v1
  opt-125m:
    transformers: opt
    head: none
    seq_len: 2048
    options:
      vocab_size: 50272
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      ffn_dim: 3072
      max_position_embeddings: 2048
  opt-13b:
    transformers: opt
    head: none
    seq_len: 2048
    options:
      vocab_size: 50272
      hidden_size: 5120
      num_hidden_layers: 40
      num_attention_heads: 40
      ffn_dim: 20480
      max_position_embeddings: 2048
  opt-1_3b:
    transformers: opt
    head: none
    seq_len: 2048
    aliases:
    - opt-1.3b
    options:
      vocab_size: 50272
      hidden_size: 2048
      num_hidden_layers: 24
      num_attention_heads: 32
      ffn_dim: 8192
      max_position_embeddings: 2048
  opt-2_7b:
    transformers: opt
    head: none
    seq_len: 2048
    aliases:
    - opt-2.7b
    options:
      vocab_size: 50272
      hidden_size: 2560
      num_hidden_layers: 32
      num_attention_heads: 32
      ffn_dim: 10240
      max_position_embeddings: 2048
  opt-30b:
    transformers: opt
    head: none
    seq_len: 2048
    options:
      vocab_size: 50272
      hidden_size: 7168
      num_hidden_layers: 48
      num_attention_heads: 56
      ffn_dim: 28672
      max_position_embeddings: 2048
  opt-350m:
    transformers: opt
    head: none
    seq_len: 2048
    options:
      vocab_size: 50272
      hidden_size: 1024
      num_hidden_layers: 24
      num_attention_heads: 16
      ffn_dim: 4096
      max_position_embeddings: 2048
      word_embed_proj_dim: 512
      do_layer_norm_before: false
  opt-66b:
    transformers: opt
    head: none
    seq_len: 2048
    options:
      vocab_size: 50272
      hidden_size: 9216
      num_hidden_layers: 64
      num_attention_heads: 72
      ffn_dim: 36864
      max_position_embeddings: 2048
  opt-6_7b:
    transformers: opt
    head: none
    seq_len: 2048
    aliases:
    - opt-6.7b
    options:
      vocab_size: 50272
      hidden_size: 4096
      num_hidden_layers: 32
      num_attention_heads: 32
      ffn_dim: 16384
      max_position_embeddings: 2048
  qwen3-0_6b:
    aliases:
    - qwen3-0.6b
    - Qwen3-0.6B
    transformers: qwen3
    head: causal_lm
    seq_len: 2048
    options:
      vocab_size: 151936
      hidden_size: 1024
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      head_dim: 128
      intermediate_size: 3072
      max_position_embeddings: 40960
      tie_word_embeddings: true
  raft:
    torchvision: raft_small
    inputs:
    - - batch
      - 3
      - 520
      - 960
    - - batch
      - 3
      - 520
      - 960
  resnet101:
    torchvision: resnet101
  resnet152:
    torchvision: resnet152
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
  squeezenet:
    torchvision: squeezenet1_0
  ssd:
    factory: lowtide.zoo.networks:ssd
    inputs:
    - - batch
      - 3
      - 300
      - 300
  swin:
    torchvision: swin_t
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
  transformer_dflt:
    factory: lowtide.zoo.networks:transformer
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
  vgg16:
    torchvision: vgg16
  vgg19:
    torchvision: vgg19
  vit:
    torchvision: vit_b_16
  xlmr:
    transformers: xlm-roberta
    head: none
    seq_len: 256
    options:
      vocab_size: 250002
      hidden_size: 768
      num_hidden_layers: 12
      num_attention_heads: 12
      intermediate_size: 3072
      max_position_embeddings: 514
      type_vocab_size: 1
