"""Fine-tunes and evaluates a small pretrained model with LoRA and dynamic padding, in the memory that it can have.

pip install peft accelerate
python examples/fine_tune_lora.py                 # downloads distilgpt2, and learns from Python's own manual
python examples/fine_tune_lora.py --budget none   # the same run without lowtide, with the same losses

On a CPU, try both after `ulimit -d 3500000`: only the first has room.
"""

import argparse
import logging
import tempfile
from pydoc_data.topics import topics

import peft
import transformers

import lowtide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--budget", default="auto", help="such as 800MiB; or none, to train without lowtide")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lowtide").setLevel(logging.INFO)
    transformers.set_seed(0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    passages = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n") if len(part) > 400]
    data = [tokenizer(passage, truncation=True, max_length=256) for passage in passages]

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=8,
            max_steps=options.steps,
            learning_rate=1e-3,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=4,
        )
        padding = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(model, settings, padding, data[16:], data[:16])
        step = None if options.budget == "none" else lowtide.attach(trainer, budget=options.budget, timeout=10)
        trainer.train()
    if step:
        print(step, step.plan, sep="\n")


if __name__ == "__main__":
    main()
