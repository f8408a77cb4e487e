"""llama.cpp's programs, and a Llama model's folder as the GGUF file that they start from."""

import json
import os
import pydoc_data.topics
import re
import subprocess
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from fpjit import _c

PROGRAMS = _c.DIRECTORY / "llama" / "bin"
TEXT = "\n".join(pydoc_data.topics.topics[key] for key in ("types", "specialnames", "compound"))


def download(name):
    wanted = ["config.json", "generation_config.json", "token*.json", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=wanted))


def write_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in load_file(folder / "model.safetensors").items():
        if found := re.search(r"\.([qk])_proj", name):
            # llama.cpp rotates neighbours, where transformers rotates a head's two halves.
            x = x.unflatten(0, (heads[found[1]], 2, -1)).transpose(1, 2).reshape(x.shape)
        x = x.half() if x.ndim > 1 else x.float()
        writer.add_tensor(names.get_name(name, [".weight"]), x.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(program, *words):
    words = [PROGRAMS / f"llama-{program}", *map(str, words)]
    return subprocess.run(
        words, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout


def quantize(source, target, kind):
    """With one type for all layers. Rows that do not fit Q4_K get Q5_0."""
    own = ("ffn_down=q4_k", "attn_v=q5_0") if kind == "Q4_K_S" else ()
    options = [word for each in own for word in ("--tensor-type", each)]
    run("quantize", *options, "--token-embedding-type", "f16", source, target, kind, os.cpu_count())


def perplexity(path, chunks):
    text = Path(path).with_suffix(".txt")
    text.write_text(TEXT)
    printed = run("perplexity", "-m", path, "-f", text, "-c", 256, "-b", 256, "--chunks", chunks)
    return float(re.search(rb"PPL = ([\d.]+)", printed)[1])
