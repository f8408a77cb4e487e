"""Architectures of transformers at a tiny size, with random weights and inputs."""

import torch
import transformers

BASE = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = BASE | IDS | {"num_attention_heads": 2}
BERT = HEADS | {"intermediate_size": 48}
LLAMA = BERT | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2}
SHARED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
MAMBA = BASE | IDS | {"state_size": 4}
SEQ2SEQ = IDS | {
    **{"vocab_size": 100, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1},
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
}
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
SPEECH = BERT | {
    **{"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3]},
    **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
}
IMAGES = {"image_size": 16, "patch_size": 4}
VIT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, **IMAGES}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}

CONFIGS = {
    # Dense.
    "GPT2LMHeadModel": HEADS,
    "LlamaForCausalLM": LLAMA,
    "Gemma2ForCausalLM": LLAMA,
    "Phi3ForCausalLM": LLAMA,
    "GPTNeoXForCausalLM": BERT,
    "FalconForCausalLM": HEADS,
    "BloomForCausalLM": HEADS | {"pretraining_tp": 2, "slow_but_exact": True},
    "BertForMaskedLM": BERT,
    "XLNetLMHeadModel": IDS | {"vocab_size": 100, "d_model": 32, "n_layer": 1, "n_head": 2},
    # Mixtures of experts.
    "MixtralForCausalLM": EXPERTS,
    "Qwen3MoeForCausalLM": LLAMA | SHARED | {"num_experts": 3},
    "Qwen2MoeForCausalLM": LLAMA
    | SHARED
    | {"num_experts": 3, "shared_expert_intermediate_size": 16},
    "GptOssForCausalLM": EXPERTS | {"intermediate_size": 32},
    "Llama4ForCausalLM": EXPERTS | {"intermediate_size": 32, "intermediate_size_mlp": 48},
    "GraniteMoeForCausalLM": EXPERTS,
    # State-space and recurrent.
    "MambaForCausalLM": MAMBA,
    "Mamba2ForCausalLM": MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 4},
    "RwkvForCausalLM": BASE | {"num_hidden_layers": 2, "rescale_every": 0},
    # Encoder-decoder.
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": SEQ2SEQ,
    # Speech.
    "WhisperForConditionalGeneration": SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
    "Wav2Vec2ForCTC": SPEECH,
    "WavLMModel": SPEECH,
    "EncodecModel": {
        "hidden_size": 8,
        "num_filters": 4,
        "upsampling_ratios": [4],
        "codebook_size": 16,
        "target_bandwidths": [48.0],
        "num_lstm_layers": 1,
    },
    # Vision.
    "ResNetForImageClassification": STAGES | {"embedding_size": 8},
    "ConvNextModel": STAGES | {"num_stages": 2, "layer_scale_init_value": 1.0},
    "BitModel": STAGES | {"embedding_size": 8, "num_groups": 2},
    "ViTForImageClassification": VIT | {"intermediate_size": 48},
    "SwinModel": IMAGES
    | {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    "SiglipVisionModel": VIT | {"intermediate_size": 48},
}


def build(name, **changes):
    """Its weights are large enough for each to show in the output."""
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**CONFIGS[name] | changes)).eval()
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x), alpha=0.1)
        for key, x in model.named_buffers():
            if key.endswith("codebook.embed"):
                x.normal_()
    return model


def inputs_for(model):
    draw = torch.Generator().manual_seed(2)
    tokens = torch.randint(3, 100, (2, 9), generator=draw)
    shapes = {
        "pixel_values": (2, 3, 16, 16),
        "input_features": (2, 8, 20),
        "input_values": (2, 200),
    }
    name = model.main_input_name
    x = tokens if name == "input_ids" else torch.randn(shapes[name], generator=draw)
    inputs = {name: x[:, None] if model.config.model_type == "encodec" else x}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    return inputs


def run(model):
    """All that it returns but its cache and its hidden states, as one vector."""
    parts = [x for x in model(**inputs_for(model)).values() if isinstance(x, torch.Tensor)]
    return torch.cat([x.flatten().float() for x in parts])
