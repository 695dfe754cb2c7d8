"""Prune a Hugging Face language model, make its layers sparse, fine-tune it, then save it and load it again."""

import argparse
from pathlib import Path

import torch
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import sparsum as ss

TEXT = "A sparse matrix stores only the entries that are not zero, so a pruned model takes less memory and less time."
PROMPT_TOKENS = 4


def report(stage, model, tokens):
    """Print the loss on the text and how the model continues its first words, and return the logits."""
    with torch.no_grad():
        output = model.eval()(tokens, labels=tokens)
    prompt = tokens[:, :PROMPT_TOKENS]
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=10, do_sample=False)
    print(f"{stage}: loss {output.loss:.3f}, {tokenizer.decode(generated[0])!r}")
    return output.logits


def megabytes(tensors):
    return sum(tensor.nbytes for tensor in tensors) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the sparse model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    report("dense", model, tokens)

    layers = [layer for layer in model.base_model.modules() if isinstance(layer, Conv1D | torch.nn.Linear)]
    dense_size = megabytes(layer.weight for layer in layers)
    for layer in layers:
        prune.l1_unstructured(layer, "weight", options.sparsity)
    pruned = report("pruned", model, tokens)

    ss.nn.sparsify(model, min_sparsity=options.sparsity)
    print(f"converted {sum(isinstance(layer, ss.nn.SparseLinear) for layer in layers)} of {len(layers)} layers")
    print(f"their weights take {megabytes(layer.weight for layer in layers):.1f} MB, and took {dense_size:.1f} MB")
    difference = (report("sparse", model, tokens) - pruned).norm() / pruned.norm()
    print(f"relative difference from the pruned model's logits: {difference:.1e}")

    optimizer = torch.optim.Adam([layer.values for layer in layers], lr=1e-3)
    for _ in range(options.steps):
        model.zero_grad()
        model.train()(tokens, labels=tokens).loss.backward()
        optimizer.step()
    tuned = report("fine-tuned", model, tokens)

    model.save_pretrained(options.folder)
    print(f"saved {(options.folder / 'model.safetensors').stat().st_size / 1e6:.1f} MB")
    reloaded = ss.nn.load(AutoModelForCausalLM, options.folder)
    print("same logits after reloading:", torch.equal(report("reloaded", reloaded, tokens), tuned))
