"""Random mixture-of-experts models from transformers, small enough to build in a test."""

import tokenizers
import torch
import transformers

VOCABULARY = 64
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,  # large, so that the experts matter to the logits
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
CONFIGS = {
    "granitemoe": {"num_local_experts": 8},
    # A shared expert, and a dense layer.
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 16,
        "mlp_only_layers": [0],
    },
    # Biases, transposed weights and a gate of its own.
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
}


def save_model(family, folder):
    """The tokenizer's words are the numbers below VOCABULARY."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON, **CONFIGS[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)
