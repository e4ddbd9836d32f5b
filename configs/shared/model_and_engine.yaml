# @package _global_
device: auto  # auto, cpu or cuda
exact: false  # log-probs do not depend on the batch, and equal the built-in trainer's bit for bit

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # a folder, or the hub's NAME or NAME@REVISION
  dtype: auto  # bfloat16 on a GPU and float32 on a CPU; or name one of those, or float16
  load_format: safetensors  # or dummy: random weights from config.json alone

# The Engine keywords of the same names.
engine:
  max_model_len: null  # null: the longest prompt plus sampling.max_tokens
  gpu_memory_utilization: 0.8
  kv_cache_tokens: null
  page_size: 16
  max_batch_size: 512
  prefill_chunk_tokens: 8192
  group_attention: true
  speculation: auto  # or off, or a fixed number of draft tokens
  implementation: auto  # native where it can be; or transformers, the general path over its modules
  backend: auto  # FlashInfer on a GPU; triton needs no CUDA toolkit
  poison_on_wake: false
  quantization: null  # or fp8
  kv_cache_dtype: auto  # or fp8

# The SamplingParams fields of the same names.
sampling:
  n: 1
  max_tokens: 256
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  min_p: 0.0
  stop: []
