import itertools

from hf_mixradix.messages import command_line_messages
from hf_mixradix.recipe import progress
from tests.helpers import rows, tiny_model, trainer


def test_a_log_gets_a_few_lines_with_the_time_left_and_no_dictionaries(tmp_path, capsys, monkeypatch):
    run = trainer(tiny_model(num_labels=4), tmp_path, rows(4, 16), max_steps=20, logging_steps=2)
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, 10).__next__)
    progress.Progress().attach(run)
    with command_line_messages():
        run.train()
    out, err = capsys.readouterr()
    lines = [line for line in err.splitlines() if line.startswith("Training")]
    assert (out, len(lines), lines[0]) == ("", 9, "Training: 10% done, about 3 min left.")
    assert lines[-1].startswith("Training: 90% done, about 20 s left, loss ")
