"""Fine-tunes distilgpt2 on a text file with an unchanged Hugging Face Trainer.

elastic-train submit examples/finetune_distilgpt2.py --chaos 60s
python examples/finetune_distilgpt2.py --steps 2
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, the language reference in Python's help()")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--length", type=int, default=32, help="tokens in a sample")
parser.add_argument("--batch", type=int, default=2, help="samples that a worker takes at once")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
text = args.text.read_text(encoding="utf-8") if args.text else " ".join("\n".join(topics.values()).split())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
samples = [{"input_ids": ids, "labels": ids} for ids in tokens.split(args.length) if len(ids) == args.length]
if len(samples) < 32:
    parser.error(f"The text has {len(tokens)} tokens, and at least {32 * args.length} are needed.")

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(args.model),
    processing_class=tokenizer,
    args=TrainingArguments(
        output_dir="outputs",
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    ),
    train_dataset=samples[16:],
    eval_dataset=samples[:16],
)
before = trainer.evaluate(metric_key_prefix="initial")["initial_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Loss on held-out text: {before:.2f} before, {after:.2f} after {trainer.state.global_step} steps")
