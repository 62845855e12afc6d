import csv
import gc
import json
import shutil
import signal
import threading

import onnxruntime
import pytest
import torch
import transformers as tf
from click.testing import CliRunner
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_mixradix import MixedRadixTrainer, messages
from hf_mixradix.cli.main import main
from hf_mixradix.cli.predictor import Predictor
from tests.helpers import bert_config, run_python, save_backbone, text_of, tokenizer
from tests.stand_in_hub import TOKEN, StandInHub
from tests.training.test_distributed import torchrun

NAMES = ["007", "7", "1.10", "1.1", "NA", "=1+1", "<b>x</b>", "-1"]


def command(*args, code=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    save_backbone(folder / "backbone")
    write(folder / "jobs.csv", [("Job", "Label"), *((text_of(i % 8, i % 3), NAMES[i % 8]) for i in range(96))])
    command(*train(folder, folder / "out"))
    return folder


def train(folder, output, file="jobs.csv", model="backbone"):
    return "train", "--train-file", folder / file, "--model", folder / model, "--output-dir", output


def best_labels(model, *args, **options):
    lines = command("predict", model, "--input-file", *args, **options).stdout.splitlines()
    return [next((found["label"] for found in json.loads(line)["predictions"]), None) for line in lines]


@pytest.mark.parametrize(
    ("args", "code", "expected"),
    [
        (["--help"], 0, "Usage: hf-mixradix"),
        (["train", "--help"], 0, "--ngrams / --no-ngrams"),
        (["plan", "360"], 0, "3 x 3 x 3 x 4 x 4"),
        (["plan", 10**12], 0, "No tree"),
        (["plan", 1], 2, "x>=2"),
        (["train", "--output-dir", "out", "--model", "ngrams", "--no-ngrams"], 2, "leave out --no-ngrams"),
        (["train", "--output-dir", "out", "--epochs", "nan"], 2, "--epochs is nan"),
    ],
)
def test_help_plan_and_usage_errors_load_no_torch(args, code, expected):
    result = run_python("-X", "importtime", "-m", "hf_mixradix_launcher", *args, check=False)
    assert result.returncode == code
    assert expected in result.stdout + result.stderr
    assert " torch" not in result.stderr


def test_importing_registers_the_models_whatever_the_program_is_called(tmp_path):
    script = tmp_path / "hf-mixradix"
    script.write_text("import hf_mixradix, transformers; transformers.AutoConfig.for_model('mixradix_ngrams')")
    run_python(script)


def test_the_launcher_defers_registration_for_its_own_import_only():
    check = "atexit.register(lambda: print(launcher.DEFER_REGISTRATION in os.environ))"
    code = f"import atexit, os, hf_mixradix_launcher as launcher; {check}; launcher.main()"
    assert run_python("-c", code, "--version").stdout.splitlines()[-1] == "False"


def test_a_command_within_another_program_leaves_its_collector_and_logging_alone(folder):
    frozen = gc.get_freeze_count()
    command("predict", folder / "out", "--input-file", folder / "jobs.csv")
    assert gc.get_freeze_count() == frozen
    assert (messages.logger.handlers, messages.logger.level, messages.logger.propagate) == ([], 0, True)
    assert messages.option_name("batch_size") == "batch_size"


def test_predict_keeps_order_rows_and_label_text(folder, tmp_path):
    texts = [text_of(label, 5 * (label % 2)) for label in range(8)]
    source = write(tmp_path / "new.csv", [("id", "job"), *enumerate([*texts, "", "=cmd()"])])
    command("predict", folder / "out", "--input-file", source, "--output-file", tmp_path / "a.jsonl")
    answers = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [answer["text"] for answer in answers] == [*texts, "", "=cmd()"]
    assert [answer["predictions"][0]["label"] for answer in answers[:8:2]] == NAMES[::2]
    assert answers[8]["predictions"] == []
    served = tf.pipeline("text-classification", model=str(folder / "out"), device="cpu")(texts[1])[0]
    assert answers[1]["predictions"][0] == {"label": served["label"], "score": pytest.approx(served["score"], 1e-3)}

    command("predict", folder / "out", "--input-file", source, "--output-file", tmp_path / "a.csv", "--top-k", 99)
    table = list(csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert (len(table), table[-1][:3]) == (11, ["9", "'=cmd()", "'=cmd()"])
    assert set(table[1][3::2]) == {*NAMES, "'=1+1"} - {"=1+1"}


def test_predict_answers_each_row_of_standard_input(folder):
    first, second = text_of(0, 0), text_of(1, 0)
    assert best_labels(folder / "out", "-", stdin=f"{first}\n\n{second}\n") == ["007", None, "7"]
    table = f"id,job\n1,{first}\n2,too,wide\n3,{second}\n"
    assert best_labels(folder / "out", "-", "--skip-bad-rows", stdin=table) == ["007", None, "7"]
    assert "100% of the tokens are [UNK]" in command("predict", folder / "out", "--input-file", "-", stdin="ครู").stderr


def test_joined_columns_are_remembered_and_validation_labels_stay_unseen(folder, tmp_path):
    rows = [("a", "b", "label"), *((f"w{i % 2}", f"w{5 + i // 2}", f"c{i}") for i in range(4))]
    held = write(tmp_path / "held.csv", [*rows, ("w8", "w9", "new")])
    flags = "--text-column", "a", "--text-column", "b", "--validation-file", held, "--freeze-backbone"
    said = command(*train(folder, tmp_path / "out", write(tmp_path / "a.csv", rows)), *flags).output
    assert "text from 'a' + 'b', label from 'label'" in said
    assert "4 of the 5 rows of held.csv repeat a training text" in said
    assert "4 labels from 4 rows; 80.0% right on 5 held-out rows, of which 1 have" in said
    card = (tmp_path / "out/README.md").read_text()
    assert "On held.csv" in card
    assert "| accuracy | 0.8 |" in card
    assert best_labels(tmp_path / "out", held)[:4] == ["c0", "c1", "c2", "c3"]


def test_cells_with_several_labels_are_refused_unless_declared_whole(folder, tmp_path):
    file = write(tmp_path / "a.csv", [("text", "label"), ("w1", "a"), ("w2", "a;b")])
    assert "several labels" in command(*train(folder, tmp_path / "out", file), code=1).output
    assert "2 labels" in command(*train(folder, tmp_path / "out", file), "--whole-labels", "--epochs", 1).output


def test_long_texts_are_cut_to_the_positions_that_a_roberta_has(folder, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = tf.RobertaConfig(vocab_size=100, max_position_embeddings=10, pad_token_id=0, **sizes)
    for part in (tf.RobertaModel(config), tokenizer()):
        part.save_pretrained(tmp_path / "roberta")
    file = write(tmp_path / "a.csv", [("text", "label"), ("w1 " * 20, "a"), ("w2 " * 20, "b")])
    command(*train(folder, tmp_path / "out", file, tmp_path / "roberta"), "--epochs", 1)
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 9
    assert best_labels(tmp_path / "out", file) == ["a", "b"]


def test_a_librarys_own_error_is_no_traceback(folder, tmp_path):
    shutil.copytree(folder / "backbone", tmp_path / "broken")
    (tmp_path / "broken/model.safetensors").write_bytes(b"cut")
    arguments = train(folder, tmp_path / "out", model=tmp_path / "broken")
    assert "SafetensorError" in command(*arguments, code=1).output
    with pytest.raises(SafetensorError):
        command("--traceback", *arguments)


def test_a_failed_prediction_leaves_files_as_they_were(folder, tmp_path, monkeypatch):
    source, output = write(tmp_path / "a.csv", [["text"], ["w1"], ["w2", "extra"]]), tmp_path / "a.jsonl"
    output.write_text("earlier")
    predict = "predict", folder / "out", "--input-file", source, "--output-file", output
    assert "--overwrite" in command(*predict, code=1).output
    assert "--overwrite" in command("evaluate", *predict[1:4], "--report", output, code=1).output
    assert "line 3" in command(*predict, "--overwrite", code=1).output
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "features", lambda *_: signal.raise_signal(signal.SIGTERM))
        command(*predict, "--overwrite", "--skip-bad-rows", code=143)
    assert (
        "input file"
        in command("predict", folder / "out", "--input-file", source, "--output-file", source, code=1).output
    )
    assert "no folder" in command("predict", tmp_path / "gone", "--input-file", source, code=1).output
    assert "not a mixed-radix" in command("predict", folder / "backbone", "--input-file", source, code=1).output
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)


def test_evaluate_counts_unseen_labels_as_wrong_and_the_page_escapes_text(folder, tmp_path):
    rows = [("text", "label"), *((text_of(i, 0), NAMES[i]) for i in range(8)), ("w1", "never"), (text_of(6, 0), "7")]
    result = command(
        "evaluate", folder / "out", "--input-file", write(tmp_path / "a.csv", rows), "--report", tmp_path / "a.html"
    )
    metrics, page = json.loads(result.stdout), (tmp_path / "a.html").read_text()
    assert (metrics["rows"], metrics["unseen_label_rows"], metrics["accuracy"]) == (10, 1, 0.8)
    assert '<td data-name="given">&lt;b&gt;x&lt;/b&gt;</td>' in page
    assert "<b>" not in page


def test_a_model_is_overwritten_only_when_asked(folder, tmp_path):
    assert "--overwrite" in command(*train(folder, folder / "out"), code=1).output
    (tmp_path / "notes.txt").write_text("mine")
    assert "100.0% right on 96" in command(*train(folder, tmp_path), "--overwrite", "--freeze-backbone").output
    assert (tmp_path / "notes.txt").read_text() == "mine"
    name = "encoder.layer.0.output.dense.weight"
    assert_close(
        load_file(tmp_path / "model.safetensors")[f"backbone.{name}"],
        load_file(folder / "backbone/model.safetensors")[name],
    )


def interrupt(monkeypatch, *args):
    step = MixedRadixTrainer.training_step

    def interrupted(self, *args):
        if self.state.global_step == 25:
            raise KeyboardInterrupt
        return step(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(MixedRadixTrainer, "training_step", interrupted)
        assert "Aborted" in command(*args, code=1).output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_resuming_ends_where_an_unbroken_run_does(folder, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # Equal bits are promised on a CPU only.
    command(*train(folder, unbroken := tmp_path_factory.mktemp("unbroken")))
    assert "no interrupted run" in command(*train(folder, tmp_path), "--resume", code=1).output
    interrupt(monkeypatch, *train(folder, tmp_path))
    assert "differ: seed" in command(*train(folder, tmp_path), "--resume", "--seed", 1, code=1).output
    other = shutil.copytree(folder / "backbone", tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    tf.BertModel(bert_config()).save_pretrained(other)
    assert "differ: model" in command(*train(folder, tmp_path, model=other), "--resume", code=1).output
    command(*train(folder, tmp_path), "--resume")
    assert (tmp_path / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
    assert not list(tmp_path.glob("checkpoint-*"))


def test_overwriting_loses_nothing_before_the_new_model_is_whole(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "out", tmp_path, dirs_exist_ok=True)
    for name in ("checkpoint-1", "checkpoint-5000"):
        shutil.copytree(folder / "out", tmp_path / name)
    before, arguments = contents(tmp_path), train(folder, tmp_path, model=tmp_path / "checkpoint-5000")
    assert "diverged" in command(*arguments, "--overwrite", "--learning-rate", 1e30, code=1).output
    interrupt(monkeypatch, *arguments, "--overwrite")

    def full_disk(*args, **options):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("hf_mixradix.recipe.saving.write_card", full_disk)
        assert "No space" in command(*arguments, "--resume", code=1).output
    assert before.items() <= contents(tmp_path).items()
    command(*arguments, "--resume")
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert {path.parent for path in after if after[path] != before[path]} == {tmp_path}


def test_a_saved_model_keeps_its_head_only_for_its_own_labels(folder, tmp_path):
    texts = [text_of(index, 0) for index in range(8)]
    for index, labels in enumerate([NAMES, [*"hgfedcba"], NAMES[:3]]):
        file = write(tmp_path / "a.csv", [("text", "label"), *zip(texts, labels, strict=False)])
        # One step is too few to mend rows that stood for other labels.
        said = command(*train(folder, tmp_path / str(index), file, "out"), "--epochs", 1).output
        assert ("Going on from the head" in said) == (labels == NAMES)
        assert best_labels(tmp_path / str(index), file) == labels


def run_with_hub(folder, *args):
    """Run Python against a stand-in for the Hub, and return that."""
    with StandInHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder / "home"), "no_proxy": "127.0.0.1"}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        run_python(*args, env=env)
        hub.shutdown()
    return hub


def test_pushing_sends_the_columns_and_leaves_visibility_to_the_owner(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    hub = run_with_hub(tmp_path, "-m", "hf_mixradix", *train(folder, tmp_path), "--overwrite", "--push-to-hub", "org/m")
    files = hub.commits["org/m"]["main"]
    assert not hub.created["org/m"].keys() & {"visibility", "private"}
    assert files.keys() == {path.name for path in (folder / "out").iterdir()} - {"training_args.bin"}
    assert json.loads(files["training_data.json"])["columns"] == {"text": ["Job"], "label": ["Label"]}
    assert b'model="org/m"' in files["README.md"]


def test_a_data_set_by_name_on_two_processes(folder, tmp_path):
    (tmp_path / "data").mkdir()
    lines = (json.dumps({"sentence": text_of(i % 8, i % 3), "intent": NAMES[i % 8]}) for i in range(96))
    (tmp_path / "data/train.jsonl").write_text("\n".join(lines))
    options = ["--dataset", tmp_path / "data", "--model", folder / "backbone", "--output-dir", tmp_path / "out"]
    assert torchrun("-m", "hf_mixradix", "train", *options, "--freeze-backbone").stdout.count("100.0% right on 96") == 1


def test_convert_and_export(folder, tmp_path):
    flat = tf.BertForSequenceClassification(bert_config(id2label=dict(enumerate(NAMES)))).eval()
    flat.save_pretrained(tmp_path / "flat")
    tokenizer().save_pretrained(tmp_path / "flat")
    convert = ["convert", tmp_path / "flat", "--output-dir", tmp_path / "fast"]
    assert "needs calibration" in command(*convert, code=1).output
    command(*convert, "--calibration-file", folder / "jobs.csv", "--text-column", "job")
    command("export", tmp_path / "fast", "--output-file", tmp_path / "m.onnx")
    inputs = tokenizer()(["w1 w2"], return_tensors="pt")
    (top,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["top_labels"], {k: v.numpy() for k, v in inputs.items()}
    )
    assert top.tolist() == flat(**inputs).logits.topk(5).indices.tolist()
    assert json.loads((tmp_path / "m.labels.json").read_text()) == NAMES


def test_the_demo_compares_both_heads():
    lines = command("demo", "--tokens", 1, "--steps", 2, "--names", 50).stdout.splitlines()
    assert [line.split()[:2] for line in lines[2:4]] == [["digits", "212,160"], ["stock", "1,352,160"]]
    assert any(line.startswith("two typing errors") for line in lines)
    assert [line.split()[:3] for line in lines[-2:]] == [["flat", "360", "23,400"], ["mixed-radix", "17", "3,537"]]


def test_evaluate_shows_a_label_that_is_spelt_otherwise_than_the_models(folder, tmp_path):
    file = write(tmp_path / "a.csv", [("text", "label"), (text_of(4, 0), "na"), (text_of(1, 0), "7")])
    said = command("evaluate", folder / "out", "--input-file", file).stderr
    assert "1 of 2 rows count as wrong" in said
    assert "One is 'na'; the model has labels such as 'NA'" in said


def test_train_says_why_it_measured_nothing(folder, tmp_path):
    file = write(tmp_path / "a.csv", [("text", "label"), *((text_of(i, 0), i) for i in range(8))])
    said = command(*train(folder, tmp_path / "out", file), "--epochs", 1).stdout.splitlines()[-1]
    assert "fewer than 50 rows" in said
    assert "accuracy was not measured (--validation-file" in said


def test_ngrams_learn_any_script_with_no_download_and_can_train_on(tmp_path):
    jobs = {"cook": "พ่อครัว", "teacher": "大学教授", "driver": "Chauffeur routier"}
    rows = [(f"{'x ' * 200 * (i % 2)}{text} {i}", label) for label, text in jobs.items() for i in range(8)]
    file, out = write(tmp_path / "jobs.csv", [("text", "label"), *rows]), tmp_path / "out"
    options = "train", "--train-file", file, "--output-dir"
    assert "--freeze-backbone" in command(*options, out, "--model", "ngrams", "--freeze-backbone", code=2).output
    command(*options, out, "--model", "ngrams")
    command(*options, tmp_path / "more", "--model", out, "--epochs", 1)
    new = write(tmp_path / "new.csv", [["text"], ["ครัว"], ["教授"], ["x " * 200 + "CHAUFFEUR"], ["жук"]])
    answers = command("predict", tmp_path / "more", "--input-file", new, "--top-k", 1).stdout.splitlines()
    found = [[best["label"] for best in json.loads(line)["predictions"]] for line in answers]
    assert found == [["cook"], ["teacher"], ["driver"], []]
