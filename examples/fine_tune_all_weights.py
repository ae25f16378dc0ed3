"""Trains all weights of a pretrained model with AdamW, in a budget of a third of their size.

pip install accelerate
python examples/fine_tune_all_weights.py           # downloads flan-t5-base, and learns from Python's own manual
python examples/fine_tune_all_weights.py --eager   # the same run without lowtide, with the same losses

On a CPU the weights, gradients and optimizer state live in a file, which takes 4 GB of disk.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import transformers

import lowtide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/flan-t5-base", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--eager", action="store_true", help="train without lowtide")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    transformers.set_seed(0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    passages = [part.split() for text in topics.values() for part in text.split("\n\n") if len(part) > 400]
    fixed = {"padding": "max_length", "truncation": True, "max_length": 32}
    data = [tokenizer(" ".join(words[:24]), text_target=" ".join(words[24:]), **fixed) for words in passages]

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model)
    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    if not options.eager:
        model = lowtide.offload(model)

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, per_device_train_batch_size=8, max_steps=options.steps, logging_steps=1, save_strategy="no"
        )
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        step = None if options.eager else lowtide.attach(trainer, budget=weights_bytes // 3, timeout=10)
        trainer.train()
    print(f"The weights take {weights_bytes / 2**20:.0f} MiB")
    if step:
        print(step, step.plan, sep="\n")


if __name__ == "__main__":
    main()
