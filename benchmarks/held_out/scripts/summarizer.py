"""transformers' Seq2SeqTrainer on padded batches, with an evaluation that generates by beam search."""

import random
import tempfile

import torch
import transformers
from options import args
from torch.nn.utils.rnn import pad_sequence

random.seed(0)
sizes = {"d_model": 512, "encoder_layers": 3, "decoder_layers": 3, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048}
model = transformers.MvpForConditionalGeneration(transformers.MvpConfig(vocab_size=32000, **sizes))


def pairs(count):
    return [(random.randint(60, 400), random.randint(10, 90)) for _ in range(count)]


def padded(lengths):
    sources, targets = ([torch.randint(4, 32000, (count,)) for count in side] for side in zip(*lengths))
    tokens = pad_sequence(sources, True, 1)
    return {"input_ids": tokens, "attention_mask": (tokens != 1).long(), "labels": pad_sequence(targets, True, -100)}


with tempfile.TemporaryDirectory() as folder:
    settings = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        num_train_epochs=2,
        bf16=torch.cuda.is_available(),
        eval_strategy="epoch",
        save_strategy="no",
        predict_with_generate=True,
        generation_max_length=16,
        generation_num_beams=4,
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    training, held = pairs(args.steps * args.batch_size), pairs(2 * args.batch_size)
    transformers.Seq2SeqTrainer(model, settings, padded, training, held).train()
