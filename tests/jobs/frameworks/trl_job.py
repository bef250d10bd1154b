"""TRL's trainers on a tiny language model. Usage: trl_job.py grpo|dpo"""

import copy
import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback

from tests.jobs import points
from tests.jobs.frameworks import accelerate_recipe as recipe

prompts = [f"p{number}" for number in range(24)]
vocabulary = {word: number for number, word in enumerate(["pad", "end", *prompts])}
words = Tokenizer(models.WordLevel(vocabulary, unk_token="pad"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
torch.manual_seed(recipe.SEED)
sizes = {"vocab_size": len(vocabulary), "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1))
usual = {"output_dir": "out", "learning_rate": 0.01, "save_strategy": "no", "disable_tqdm": True}
usual |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_steps": 8}


class Story(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        recipe.visit("forward", state.global_step)

    def on_step_end(self, args, state, control, **kwargs):
        recipe.visit("after", state.global_step - 1)


def reward(prompts, completions, trainer_state, **_):
    points.trace(**points.where, prompts=prompts)
    return [float(len(set(text))) for text in completions]


if sys.argv[1] == "grpo":
    # Each batch of completions serves two steps.
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_iterations": 2}
    args = trl.GRPOConfig(num_generations=4, max_completion_length=2, shuffle_dataset=False, **batches, **usual)
    data = Dataset.from_dict({"prompt": prompts})
    trainer = trl.GRPOTrainer(model, reward, args, data, processing_class=tokenizer, callbacks=[Story()])
else:
    args = trl.DPOConfig(per_device_train_batch_size=2, precompute_ref_log_probs=True, **usual)
    answers = {"chosen": [f" {each} " for each in prompts], "rejected": [f" {each} " for each in reversed(prompts)]}
    data = Dataset.from_dict({"prompt": prompts, **answers})
    trainer = trl.DPOTrainer(
        model, copy.deepcopy(model), args, train_dataset=data, processing_class=tokenizer, callbacks=[Story()]
    )
trainer.train()
if trainer.is_world_process_zero():
    Path("results.json").write_text(json.dumps(recipe.weights(model)))
