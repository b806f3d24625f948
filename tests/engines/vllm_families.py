"""The vLLM columns of the manual's table of families. test_vllm_families.py checks every cell."""

from families import FAMILIES

YES = "yes"
NOT_IN_FLOAT32 = "yes, not in float32"
FALLS_BACK = "falls back"

EXPECTED = {name: {"LoRA": YES, "full weights": YES} for name in FAMILIES} | {
    "Qwen3.5": {"LoRA": NOT_IN_FLOAT32, "full weights": NOT_IN_FLOAT32},
    "gpt-oss": {"LoRA": YES, "full weights": FALLS_BACK},
    "GPT-2": {"LoRA": FALLS_BACK, "full weights": YES},
}
