"""Engines: token ids in, token ids and log-probs out.

choice                picks the engine and the precision that suit the hardware
vllm_engine           the engine for GPUs, with:
  vllm_cpu            what its build for the CPU needs
  vllm_support        which models vLLM can serve
  vllm_weights        the names under which vLLM takes the learner's weights
transformers_engine   the engine for everything else, which is made of:
  decoding            the token loop
  kv_cache            a KV cache that stores each prompt once
  seq2seq             an encoder-decoder model as a judge
  serving_linear      linear layers whose weights and adapters can be swapped
classifier            the worker of a reward model
"""
