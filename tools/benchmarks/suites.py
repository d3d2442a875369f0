"""Named sets of contenders. Ratios are to a suite's first contender, or to the best of the llama.cpps that lead it.

A contender is named by a spec: `transformers`, `llama.cpp`, `rollouts`, `passes` or one of our methods, with options
after commas. Ours take generate()'s options, `quantize` and `drafter`. llama.cpp takes `type`, `flash_attention`
and `token_by_token`.
"""

QUANTISED_TYPES = ("Q8_0", "Q4_K_M", "Q4_0")
"""The types of file that the benchmark has llama.cpp's quantiser make."""

_SAMPLED = "temperature=0.7,seed=0"
_BLOCKS = "steps,steps=8,block_size=32,prefix_window=null"


def _llama_cpp(file_type: str) -> list[str]:
    """Return llama.cpp with and without flash attention. On a CPU each wins at something, and the faster counts."""
    spec = f"llama.cpp,type={file_type}"
    return [spec, f"{spec},flash_attention=false"]


_RIVALS = [
    "transformers",
    "transformers,prompt_lookup_num_tokens=6",
    "transformers,compile=true",
    *_llama_cpp("F16"),
    "llama.cpp,type=BF16",
    "llama.cpp,type=Q8_0",
    "autoregressive",
    "autoregressive,compile=false",
    "speculative",
    "speculative,compile=false",
]
_REUSE = [
    "speculative",
    "speculative,use_cache=false",
    "threshold",
    "threshold,use_cache=false",
    "steps",
    "steps,use_cache=false",
]

SUITES = {
    "speed": ["transformers", *_llama_cpp("F16"), "autoregressive", "speculative", "speculative,compile=false"],
    "exact": [*_llama_cpp("F16"), *_llama_cpp("BF16"), "speculative"],
    "int8": [*_llama_cpp("Q8_0"), "speculative,quantize=int8"],
    "int4": [*_llama_cpp("Q4_0"), *_llama_cpp("Q4_K_M"), "speculative,quantize=int4"],
    "plain": [*_llama_cpp("F16"), *_llama_cpp("BF16"), "autoregressive"],
    "plain-int8": [*_llama_cpp("Q8_0"), "autoregressive,quantize=int8"],
    "plain-int4": [*_llama_cpp("Q4_0"), "autoregressive,quantize=int4"],
    # This suite is not timed. Each of our contenders is compared with the llama.cpp before it.
    "fidelity": [
        "llama.cpp,type=Q8_0",
        "autoregressive,quantize=int8",
        "llama.cpp,type=Q4_K_M",
        "llama.cpp,type=Q4_0",
        "autoregressive,quantize=int4",
    ],
    "rivals": _RIVALS,
    "reuse": _REUSE,
    "everything": list(dict.fromkeys(_RIVALS + _REUSE)),
    "batch": ["transformers", "autoregressive", "speculative", "speculative,compile=false"],
    "sampling": [f"autoregressive,{_SAMPLED}", f"speculative,{_SAMPLED}", f"speculative,{_SAMPLED},best_of=4"],
    "quality": [
        "autoregressive",
        "threshold,threshold=0.9",
        "threshold,threshold=0.6",
        "steps,steps=9,block_size=12",
        "steps,steps=16,block_size=32",
    ],
    "images": ["transformers", "autoregressive", "speculative"],
    "schemas": ["transformers", "autoregressive", "speculative"],
    "rollouts": ["speculative", "rollouts,n=4,temperature=0.5,seed=0"],
    "drafter": [
        "transformers",
        "transformers,compile=true",
        "autoregressive",
        "autoregressive,compile=true",
        "speculative,pacing=false",
        "speculative,pacing=false,compile=true",
    ],
    "blocks": [
        "transformers",
        "transformers,compile=true",
        "autoregressive,compile=true",
        "steps,steps=3,block_size=256",
        "steps,steps=3,block_size=256,compile=true",
    ],
    # These three are for a block-diffusion checkpoint. llama.cpp runs its parent, which lacks only the conditioning.
    "diffusion": ["steps,steps=8,seed=0,use_cache=false", "steps,steps=8,seed=0"],
    "diffusion-step": ["passes,steps=8,plain=true", "passes,steps=8"],
    "diffusion-int8": [*_llama_cpp("Q8_0"), "steps,steps=4,quantize=int8", "steps,steps=8,quantize=int8"],
    "shapes": [f"{_BLOCKS},use_cache=false", _BLOCKS, "transformers", "autoregressive"],
}

_ON_SAME_FILE = ["llama.cpp", "llama.cpp,flash_attention=false"]
GGUF_SUITES = {
    "speed": [*_ON_SAME_FILE, "autoregressive", "speculative"],
    "plain": [*_ON_SAME_FILE, "autoregressive"],
    # llama.cpp's other settings show how far it is from itself.
    "fidelity": [*_ON_SAME_FILE, "llama.cpp,token_by_token=true", "autoregressive"],
}
"""These take the place of the suites of the same names when the model is a GGUF file, which every contender runs."""
