"""Restore capitals and punctuation: tag each word of lower-cased text with its case and the mark after it.

    python examples/token_classification.py articles.jsonl --output-dir out

Each line of the file has a `text`, with spaces around punctuation.
"""

import json

from datasets import load_dataset
from transformers import AutoTokenizer, DataCollatorForTokenClassification, HfArgumentParser, PreTrainedTokenizerBase

from hf_mixradix import MixedRadixForTokenClassification, MixedRadixTrainer, MixedRadixTrainingArguments, pipeline

CASES = ("lower", "Title", "UPPER")
MARKS = ("", ",", ".", ";", ":")
LABEL_NAMES = [case + mark for case in CASES for mark in MARKS]
WORDS_PER_EXAMPLE = 32
IGNORED = -100


def case_of(word: str) -> str:
    if len(word) > 1 and word.isupper():
        return "UPPER"
    return "Title" if word[0].isupper() else "lower"


def tagged_words(text: str) -> tuple[list[str], list[str]]:
    """Return a text's words in lower case, and each word's tag."""
    tokens = text.split()
    words = []
    tags = []
    for token, next_token in zip(tokens, [*tokens[1:], ""], strict=True):
        if token.isalnum():
            mark = next_token if next_token in MARKS else ""
            words.append(token.lower())
            tags.append(case_of(token) + mark)
    return words, tags


def encode(words: list[str], tags: list[str], tokenizer: PreTrainedTokenizerBase) -> dict[str, list]:
    """Return an example in which each word's first token has its tag, and all other tokens are ignored."""
    encoding = tokenizer(words, is_split_into_words=True)
    labels = []
    previous_word = None
    for word in encoding.word_ids():
        starts_word = word is not None and word != previous_word
        labels.append(tags[word] if starts_word else IGNORED)
        previous_word = word
    return {**encoding, "labels": labels}


def read_examples(file: str, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, list]]:
    examples = []
    for article in load_dataset("json", data_files=file, split="train")["text"]:
        words, tags = tagged_words(article)
        for start in range(0, len(words), WORDS_PER_EXAMPLE):
            end = start + WORDS_PER_EXAMPLE
            examples.append(encode(words[start:end], tags[start:end], tokenizer))
    return examples


def main() -> None:
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.set_defaults(max_steps=150, learning_rate=2e-4, per_device_train_batch_size=16, save_strategy="no")
    args, options = parser.parse_args_into_dataclasses()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    examples = read_examples(options.file, tokenizer)
    held_out = max(1, len(examples) // 20)
    model = MixedRadixForTokenClassification.from_pretrained(options.model, label_names=LABEL_NAMES)
    trainer = MixedRadixTrainer(
        model,
        args,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=examples[:-held_out],
        eval_dataset=examples[-held_out:],
        processing_class=tokenizer,
    )
    trainer.train()
    print(json.dumps(trainer.evaluate(), indent=1))
    trainer.save_model()

    tagger = pipeline("token-classification", model=args.output_dir)
    tagged = tagger("he moved to london in may however he soon left")
    print([(token["word"], token["entity"]) for token in tagged])


if __name__ == "__main__":
    main()
