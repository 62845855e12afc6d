from peft import LoraConfig, get_peft_model

from tests.helpers import tiny_model


def test_head_and_ngrams_are_the_copies_of_the_active_adapter():
    model = tiny_model(num_labels=5, ngrams=True)
    original_head = model.head
    original_ngrams = model.ngrams
    assert original_head is model.classifier
    assert original_ngrams is model.beside["classifier"]

    lora = LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    adapted = get_peft_model(model, lora, adapter_name="first")
    adapted.add_adapter("second", lora)
    for name in ("first", "second"):
        adapted.set_adapter(name)
        assert model.head is model.classifier.modules_to_save[name]
        assert model.ngrams is model.beside["classifier"].modules_to_save[name]

    with adapted.disable_adapter():
        assert model.head is original_head
        assert model.ngrams is original_ngrams
