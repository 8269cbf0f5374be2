"""Steps have 8 of the 21 samples, so an epoch has 3 of them, and 6 batches."""

import json
import shutil

import numpy as np
import pytest
import torch

import feedline
from feedline import fn
from feedline.errors import ArgumentError, DataError, StateError
from tests.client.plugin.huggingface.checks import assert_close, assert_two_exact_epochs, rows
from tests.client.plugin.huggingface.samples import COUNT, Numbered

pytestmark = pytest.mark.torchvision
KINDS = ["dataset", "dataloader", "loader"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_each_sample_once(unbroken, kind):
    assert_two_exact_epochs(rows(unbroken[kind]))


def test_it_trains_as_the_stock_trainer_does(runs, unbroken, tmp_path):
    run, model = unbroken["dataset"], runs.Mean()
    samples = [Numbered()[n] | {"features": np.float32([np.sin(n), np.cos(n), draw])} for n, draw in rows(run)]
    settings = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    args = runs.arguments(tmp_path, save_strategy="no", **settings)
    runs.transformers.Trainer(model, args, train_dataset=samples[:COUNT]).train()
    ours = runs.Trainer(runs.Mean(), args, train_dataset=samples[:COUNT])
    ours.train()
    assert ours.model.seen == model.seen and torch.equal(ours.model.layer.weight, model.layer.weight)


@pytest.mark.parametrize(
    ("kind", "step"), [*(("dataset", step) for step in range(1, 6)), ("dataloader", 4), ("loader", 4)]
)
def test_a_resumed_run_is_the_rest_of_an_unbroken_one(runs, url, unbroken, tmp_path, kind, step):
    whole = unbroken[kind]
    rest = runs.train(url, tmp_path, kind, whole["folder"] / f"checkpoint-{step}")
    assert rest["seen"] == whole["seen"][2 * step :] and rest["weights"] == whole["weights"]
    assert rest["fetched"] == 12 - 2 * step


def test_max_steps_with_a_short_last_step_in_each_epoch(runs, url, tmp_path):
    whole = runs.train(url, tmp_path, accumulation=4, max_steps=5)
    rest = runs.train(url, tmp_path, resume=tmp_path / "checkpoint-3", accumulation=4, max_steps=5)
    assert len(whole["seen"]) == 16 and rest["seen"] == whole["seen"][10:] and rest["weights"] == whole["weights"]


def test_a_checkpoint_made_after_reading_a_step_and_before_taking_it(runs, url, unbroken, tmp_path):
    """As enable_jit_checkpoint makes one."""
    trainer = runs.Trainer(runs.Mean(), runs.arguments(tmp_path, save_strategy="no"), train_dataset=Numbered())

    class Saves(runs.transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trainer._save_checkpoint(trainer.model, None)

    trainer.add_callback(Saves())
    trainer.train()
    assert runs.train(url, tmp_path, resume=tmp_path / "checkpoint-2")["seen"] == unbroken["dataset"]["seen"][4:]


def test_an_epoch_that_a_callback_ended_is_not_read_again(runs, url, tmp_path):
    class Ends(runs.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 1

    whole = runs.train(url, tmp_path, callbacks=[Ends()])
    for step in (2, 1):
        rest = runs.train(url, tmp_path, resume=tmp_path / f"checkpoint-{step}")
        assert rest["seen"] == whole["seen"][2 * step :] != []


def test_evaluating_on_the_way_changes_nothing(runs, url, unbroken, tmp_path):
    args = runs.arguments(tmp_path, eval_strategy="steps", eval_steps=2, save_strategy="no")
    sets = {"a": Numbered(), "b": runs.source(url, "loader", 4)}
    trainer = runs.Trainer(runs.Mean(), args, train_dataset=Numbered(), eval_dataset=sets)
    trainer.train()
    assert trainer.model.layer.weight.tolist() == unbroken["dataset"]["weights"]
    last = {name: value for entry in trainer.state.log_history for name, value in entry.items() if "eval" in name}
    again = trainer.evaluate()
    assert (again["eval_a_loss"], again["eval_b_loss"]) == (last["eval_a_loss"], last["eval_b_loss"])


@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_two_ranks_train_as_one_does(two_ranks, unbroken, kind):
    first, second = two_ranks[f"train {kind}"]
    assert rows(first, second) == rows(unbroken[kind]) and first["weights"] == second["weights"]
    assert_close(first, unbroken[kind], "weights", "losses")


@pytest.mark.parametrize(
    ("name", "settings"), [("unequal rows", {"batch_size": 8, "accumulation": 1}), ("counted", {"model": "Counted"})]
)
def test_every_sample_of_the_last_step_weighs_the_same(runs, url, two_ranks, tmp_path, name, settings):
    settings = settings | {"model": getattr(runs, settings.get("model", "Mean"))}
    assert_close(two_ranks[name][0], runs.train(url, tmp_path, **settings), "weights", "losses")


@pytest.mark.parametrize(("kind", "step"), [("dataset", 2), ("dataset", 3), ("dataset", 4), ("loader", 4)])
def test_two_ranks_resume(two_ranks, kind, step):
    for whole, rest in zip(two_ranks[f"train {kind}"], two_ranks[f"resume {kind} {step}"], strict=True):
        assert rest["seen"] == whole["seen"][2 * step :] and rest["weights"] == whole["weights"]


def test_a_checkpoint_resumes_on_another_number_of_ranks(runs, url, two_ranks, unbroken, tmp_path):
    whole, checkpoint = unbroken["dataset"], two_ranks["folder"] / "dataset/checkpoint-4"
    alone = runs.train(url, tmp_path, resume=checkpoint)
    assert rows(alone) == rows(whole)[COUNT + 8 :] and rows(*two_ranks["from one rank"]) == rows(whole)[8:]
    assert url in two_ranks["from one rank"][0]["where"] and "private" in alone["where"]
    assert_close(alone, whole, "weights")
    assert_close(two_ranks["from one rank"][0], whole, "weights")
    with pytest.raises(StateError, match=r"had 8 samples, and these would have 4.*product is 8"):
        runs.train(url, tmp_path, resume=checkpoint, batch_size=2)


def test_a_checkpoint_of_the_stock_trainer_resumes_only_at_an_epochs_start(runs, url, unbroken, tmp_path):
    whole = unbroken["dataset"]
    shutil.copytree(whole["folder"], stock := tmp_path / "stock", ignore=shutil.ignore_patterns("feedline*"))
    assert runs.train(url, tmp_path, resume=stock / "checkpoint-3")["seen"] == whole["seen"][6:]
    with pytest.raises(StateError, match=r"without Feedline.*ignore_data_skip"):
        runs.train(url, tmp_path, resume=stock / "checkpoint-4")
    assert (
        runs.train(url, tmp_path, resume=stock / "checkpoint-4", ignore_data_skip=True)["seen"] == whole["seen"][6:10]
    )


@pytest.mark.parametrize("model", ["Mean", "Counted"])
@pytest.mark.parametrize("kind", KINDS)
def test_metrics_are_exact_and_predictions_in_order(runs, url, two_ranks, tmp_path, kind, model):
    alone = runs.evaluate(url, tmp_path, kind, getattr(runs, model), batch_size=2)
    for result in (alone, *two_ranks[f"evaluate {kind} {model}"]):
        assert result["eval_numbers"] == result["order"] == list(range(COUNT))
        assert result["labels"] == [number % 3 for number in range(COUNT)] and result["eval_labels"] == COUNT
        assert result["eval_loss"] == pytest.approx(result["loss"], abs=1e-5)


def test_a_skipped_sample_is_in_no_metric_and_stops_a_prediction(runs, tmp_path):
    options = {
        "loader_options": {"on_error": "skip"},
        "compute_metrics": lambda result: {"rows": len(result.label_ids)},
    }
    trainer = runs.Trainer(runs.Mean(), runs.arguments(tmp_path), **options)
    assert trainer.evaluate(Numbered(bad=17))["eval_rows"] == COUNT - 1
    with pytest.raises(DataError, match="1 of the 21 samples have no prediction, such as sample 17"):
        trainer.predict(Numbered(bad=17))


def test_seq2seq_with_a_hugging_face_data_set_and_a_tokenizer(runs, tmp_path):
    import datasets
    import transformers

    from feedline.plugin.huggingface import Seq2SeqTrainer

    tokenizer = transformers.ByT5Tokenizer()
    texts = datasets.Dataset.from_dict({"text": ["ab" * (1 + number % 4) + str(number) for number in range(7)]})
    data = texts.map(lambda sample: tokenizer(sample["text"], text_target=sample["text"][::-1]))
    config = transformers.T5Config(vocab_size=384, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    settings = {"predict_with_generate": True, "generation_max_length": 4, "train_sampling_strategy": "sequential"}
    args = runs.arguments(tmp_path, cls=transformers.Seq2SeqTrainingArguments, save_strategy="no", **settings)
    results = []
    for cls in (transformers.Seq2SeqTrainer, Seq2SeqTrainer):
        torch.manual_seed(0)
        config.dropout_rate = 0
        model = transformers.T5ForConditionalGeneration(config)
        trainer = cls(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), data)
        results.append((trainer.train().training_loss, *trainer.predict(data)[:2]))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("dataset", {"train_sampling_strategy": "group_by_length"}, "group_by_length.*'random' or 'sequential'"),
        ("dataset", {"accelerator_config": {"split_batches": True}}, "split_batches=True.*batch size of one rank"),
        ("loader", {"dataloader_drop_last": True}, "'dataloader_drop_last' cannot change a loader"),
        ("dataloader", {"auto_find_batch_size": True}, "'auto_find_batch_size' cannot change a loader"),
    ],
)
def test_arguments_that_cannot_be_honoured(runs, url, tmp_path, kind, changes, message):
    with pytest.raises(ArgumentError, match=message):
        runs.train(url, tmp_path, kind, **changes)


def test_other_refusals(runs, url, tmp_path):
    args = runs.arguments(tmp_path)

    def trainer(cls=runs.Trainer, **options):
        return cls(runs.Mean(), args, **options)

    class OwnSampler(runs.Trainer):
        def _get_train_sampler(self, dataset=None):
            return iter(range(3))

    class OwnLoader(runs.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(Numbered())

    unnamed = feedline.Pipeline(4)
    unnamed.set_outputs(fn.readers.file(file_root="train")[1])
    (client := feedline.connect(url)).register("unnamed", unnamed)
    for message, call in {
        "cannot set 'seed'. Use 'data_seed'": lambda: trainer(loader_options={"seed": 1}),
        "the sampler is a range_iterator": trainer(OwnSampler, train_dataset=Numbered()).train,
        "gives a DataLoader of its own": trainer(OwnLoader).train,
        "as collate_fn": trainer(data_collator=json.dumps, train_dataset=runs.source(url, "dataloader", 4)).train,
        "drops its last batch": trainer(eval_dataset=runs.source(url, "loader", 4, last_batch="drop")).evaluate,
        "the model takes.*output_names": trainer(train_dataset=client.loader("unnamed", framework="torch")).train,
    }.items():
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.mark.parametrize("kind", ["dataloader", "loader"])
def test_the_stock_trainer_is_stopped(runs, url, tmp_path, kind):
    loader, stock = runs.source(url, kind, 4), runs.transformers.Trainer

    class Adapter(stock):
        def get_train_dataloader(self, *_):
            return loader

        get_eval_dataloader = get_train_dataloader

    adapter = Adapter(runs.Mean(), runs.arguments(tmp_path))
    given = stock(runs.Mean(), runs.arguments(tmp_path), train_dataset=loader, eval_dataset=loader)
    for call in (adapter.train, adapter.evaluate, given.train, given.evaluate):
        with pytest.raises(ArgumentError, match=r"mport Trainer from feedline\.plugin\.huggingface"):
            call()
