"""Writes a Llama model with random weights to the path given, for llama.cpp to serve."""

import sys

import gguf
import numpy as np

WIDTH = 32


def write(path: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)

    # Each byte is a token, so a test knows how long its prompts are.
    special = ["<unk>", "<s>", "</s>"]
    tokens = special + [f"<0x{byte:02X}>" for byte in range(256)] + ["▁"]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL] * len(special) + [kinds.BYTE] * 256 + [kinds.NORMAL])

    random = np.random.default_rng(1)
    writer.add_tensor("token_embd.weight", random.normal(size=(len(tokens), WIDTH)).astype("f"))
    # Bytes from 128 up would not be UTF-8, and are never the likeliest.
    output = np.zeros((len(tokens), WIDTH), "f")
    output[len(special) + ord("a") :][:26] = random.normal(size=(26, WIDTH))
    writer.add_tensor("output.weight", output)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, "f"))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", random.normal(size=(WIDTH, WIDTH)).astype("f"))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(sys.argv[1])
