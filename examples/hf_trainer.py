"""Trains a small GPT-2 on made-up text with Hugging Face's Trainer. It resumes from `out` if that has a checkpoint."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
# Each text counts upwards from a random token, with a mistake in three places out of ten.
texts = (torch.randint(100, (96, 1)) + torch.arange(16)) % 100
texts = torch.where(torch.rand(texts.shape) < 0.3, torch.randint(100, texts.shape), texts)
dataset = [{"input_ids": text, "labels": text} for text in texts]

config = GPT2Config(vocab_size=100, n_positions=16, n_embd=128, n_layer=2, n_head=4)
config.bos_token_id = config.eos_token_id = 0
args = TrainingArguments(
    output_dir="out",
    max_steps=200,
    learning_rate=2e-3,
    eval_strategy="steps",
    eval_steps=10,
    save_steps=10,
    save_total_limit=2,
    load_best_model_at_end=True,
)
trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=dataset[:64], eval_dataset=dataset[64:])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model()
print("best checkpoint:", trainer.state.best_model_checkpoint)
