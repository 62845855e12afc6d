"""Tiny real models and data, and references that compute one label at a time."""

import os
import random
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as tf

import hf_mixradix as mr
from hf_mixradix.recipe import trial

ROOT = Path(__file__).parent.parent
KINDS = ["tree", "chained", "independent"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(90)), *(f"##{c}" for c in "abcde")]


def run_python(*args, check=True, env=None, **options):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, env=env, **options)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def blobs(num_labels, hidden=16, each=2, noise=0.3, seed=0):
    """Features around one centre for each label; the centres are the same for every seed."""
    centres = torch.randn(num_labels, hidden, generator=torch.Generator().manual_seed(123))
    labels = torch.arange(num_labels).repeat(each)
    return centres[labels] + noise * torch.randn(
        len(labels), hidden, generator=torch.Generator().manual_seed(seed)
    ), labels


def clustered(num_labels, hidden):
    """One feature for each label, in families of 40 that lie close together, so that a search can pass most over."""
    generator = torch.Generator().manual_seed(5)
    families = torch.randn(num_labels // 40 + 1, hidden, generator=generator)
    members = families[torch.randperm(num_labels, generator=generator) // 40]
    return members + 0.7 * torch.randn(num_labels, hidden, generator=generator)


def random_head(num_labels, hidden=16, place=True, **options):
    head = mr.MixedRadixClassificationHead(hidden, num_labels, **options)
    if place:
        head.place_labels(*blobs(head.num_labels, hidden))
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return head


def tree_state(tree, features):
    return 20 * F.normalize((features - tree.centre) @ tree.projection.T, dim=-1)


def reference_log_probs(head, features):
    """Each label's log-probability from its digits alone, with no walk, beam or table of children."""
    kind = head.scorer
    if head.kind == "tree":
        return (tree_state(kind, features) @ kind.rows.weight.T + kind.rows.bias).log_softmax(-1)
    paths = [tuple(digits) for digits in head.digits(torch.arange(head.num_labels)).flip(-1).tolist()]
    real = {path[:length] for path in paths for length in range(len(path) + 1)}
    columns = []
    for path in paths:
        state = features if kind.projection is None else features @ kind.projection.T
        state, total, first = state + (kind.offset if head.kind == "chained" else 0), 0, 0
        for level, (radix, digit) in enumerate(zip(head.radices[::-1], path, strict=True)):
            seen = state / 10 if head.plan.rotary else F.gelu(state) if head.kind == "chained" else state
            logits = seen @ kind.weight[first : first + radix].T + kind.bias[first : first + radix]
            allowed = [other for other in range(radix) if (*path[:level], other) in real]
            total = total + logits[:, digit] - logits[:, allowed].logsumexp(1)
            if head.kind == "chained" and level < len(path) - 1:
                scale, shift = kind.moves[first + digit].chunk(2)
                if head.plan.rotary:
                    product = torch.complex(*state.chunk(2, -1)) * torch.complex(*scale.chunk(2))
                    state = torch.cat([product.real, product.imag], -1) + shift
                else:
                    state = state * scale + shift
            first += radix
        columns.append(total)
    return torch.stack(columns, dim=1)


def comparable_state(model):
    """The state dict without the head's fingerprint, which differs for weights that are only nearly equal."""
    return {name: value[:2] if name.endswith("status") else value for name, value in model.state_dict().items()}


def gradients(module, loss, *extra):
    found = torch.autograd.grad(
        loss, [*extra, *(p for p in module.parameters() if p.requires_grad)], materialize_grads=True
    )
    return [grad.to_dense() for grad in found]


def bert_config(**options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tf.BertConfig(**{"vocab_size": len(WORDS), "max_position_embeddings": 64, **sizes, **no_dropout, **options})


def tokenizer():
    return tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=64)


def save_backbone(path):
    torch.manual_seed(0)
    tf.BertModel(bert_config(initializer_range=0.2)).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def use_as_default(backbone, monkeypatch):
    """Put a local folder in the place of the recipe's English backbone, and a missing one in the multilingual's."""
    monkeypatch.setattr(trial, "DEFAULT_MODEL", backbone)
    monkeypatch.setattr(trial, "MULTILINGUAL_MODEL", f"{backbone}/missing")


def tiny_model(model_class=None, **options):
    torch.manual_seed(0)
    model_class = model_class or mr.MixedRadixForSequenceClassification
    return model_class.from_backbone(tf.BertModel(bert_config(initializer_range=0.2)), **options)


def text_of(label, extra):
    return f"w{label % 30} w{30 + label // 30 % 30} w{60 + label // 900}" + " w89" * extra


def rows(num_labels, count, seed=0):
    """Tokenized rows of 5 to 7 tokens that spell their label."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(num_labels, (count,), generator=generator).tolist()
    encoded = tokenizer()([text_of(label, index % 3) for index, label in enumerate(labels)])["input_ids"]
    return [{"input_ids": ids, "labels": label} for ids, label in zip(encoded, labels, strict=True)]


def noisy_rows(count, seed):
    """Texts and 12 labels. A third of the words are of any label, so some texts are clear and others are not."""
    rng = random.Random(seed)
    pairs = []
    for _ in range(count):
        label = rng.randrange(12)
        words = [rng.choice([label, label, rng.randrange(12)]) for _ in range(rng.randint(1, 6))]
        pairs.append((" ".join(f"w{word + 12 * rng.randrange(3)}" for word in words), f"job {label}"))
    return tuple(zip(*pairs, strict=True))


def batch(count=4):
    return tokenizer()([text_of(7 * index, index % 3) for index in range(count)], padding=True, return_tensors="pt")


def arguments(path, **options):
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    return mr.MixedRadixTrainingArguments(str(path), **{**quiet, "per_device_eval_batch_size": 32, **options})


def trainer(model, path, data, evaluation=None, compute_metrics=None, **options):
    return mr.MixedRadixTrainer(
        model=model,
        args=arguments(path, **options),
        train_dataset=data,
        eval_dataset=evaluation,
        processing_class=tokenizer(),
        compute_metrics=compute_metrics,
    )
