"""Restore capitals and punctuation: tag each word of lower-cased text with its case and the mark after it.

    python examples/token_classification.py articles.jsonl --output-dir out

Each line of the file has a `text`, with spaces around punctuation.
"""

import json
from typing import Any

import transformers as tf
from datasets import load_dataset

import hf_mixradix as mr

CASES = ("lower", "Title", "UPPER")
MARKS = ("", ",", ".", ";", ":")
NAMES = [case + mark for case in CASES for mark in MARKS]
WORDS = 32


def tagged_words(text: str) -> tuple[list[str], list[str]]:
    tokens = text.split()
    pairs = [(word, after) for word, after in zip(tokens, [*tokens[1:], ""], strict=True) if word.isalnum()]
    cases = [CASES[2 if len(word) > 1 and word.isupper() else word[0].isupper()] for word, _ in pairs]
    tags = [case + (after if after in MARKS else "") for case, (_, after) in zip(cases, pairs, strict=True)]
    return [word.lower() for word, _ in pairs], tags


def main() -> None:
    parser = tf.HfArgumentParser(mr.MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.set_defaults(max_steps=150, learning_rate=2e-4, per_device_train_batch_size=16, save_strategy="no")
    args, options = parser.parse_args_into_dataclasses()
    tokenizer, rows = tf.AutoTokenizer.from_pretrained(options.model), []
    for article in load_dataset("json", data_files=options.file, split="train")["text"]:
        words, tags = tagged_words(article)
        for start in range(0, len(words), WORDS):
            row: Any = tokenizer(words[start : start + WORDS], is_split_into_words=True)
            ids = row.word_ids()
            firsts = [word if word != before else None for word, before in zip(ids, [None, *ids], strict=False)]
            rows.append({**row, "labels": [-100 if word is None else tags[start + word] for word in firsts]})

    model = mr.MixedRadixForTokenClassification.from_pretrained(options.model, label_names=NAMES)
    collator, held_out = tf.DataCollatorForTokenClassification(tokenizer), max(1, len(rows) // 20)
    trainer = mr.MixedRadixTrainer(model, args, collator, rows[:-held_out], rows[-held_out:], tokenizer)
    trainer.train()
    print(json.dumps(trainer.evaluate(), indent=1))
    trainer.save_model()
    tag = mr.pipeline("token-classification", model=args.output_dir)
    print([(found["word"], found["entity"]) for found in tag("he moved to london in may however he soon left")])


if __name__ == "__main__":
    main()
