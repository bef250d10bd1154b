"""Fine-tunes a language model with LoRA, and keeps the adapter with the lowest validation loss.

elastic-train submit examples/lora.py --name lora --chaos 30s -- --model distilbert/distilgpt2
elastic-train export lora --step best --adapter -o lora/adapter

PEFT then loads the folder lora/adapter. Without --model, nothing is downloaded: a tiny untrained GPT-2 reads bytes.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import elastic_agent

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", help="a causal language model's name or folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, a part of Python's language reference")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--validate-every", type=int, default=10)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()

job = elastic_agent.init()
text = args.text.read_text(encoding="utf-8") if args.text else " ".join(topics["specialnames"].split())
if args.model:
    base = AutoModelForCausalLM.from_pretrained(args.model)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
else:
    config = GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    base, tokens = AutoModelForCausalLM.from_config(config), torch.tensor(list(text.encode()))
samples = tokens[: len(tokens) // 32 * 32].view(-1, 32)
if len(samples) < 32:
    parser.error(f"The text has {len(tokens)} tokens, and at least 1024 are needed.")
held_out, train_set = samples[:16], samples[16:]

lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
model = job.replicate(get_peft_model(base, lora).to(job.device).train())
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.lr)


def validate():
    loss = job.evaluate(held_out, lambda ids: {"loss": model(ids, labels=ids).loss}, micro_batch=2)["loss"]
    job.log(val_loss=loss, perplexity=math.exp(loss))


job.track(model=model, optimizer=optimizer)
job.every(args.validate_every, validate)
job.keep_best("val_loss", mode="min")

for step in job.steps(train_set, global_batch=8, micro_batch=2, total=args.steps):
    for ids in step:
        step.backward(model(ids, labels=ids).loss)
    optimizer.step()
    job.log(loss=step.loss)
