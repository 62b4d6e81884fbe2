"""Hugging Face's and timm's models and batches. All are tiny, and built from configurations."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import tnlib as tn
from tests.helpers import assert_near, count

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
QUIET, SIZES = {"progress": False}, {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=16, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, **SIZES}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    ).eval()


def bert():
    sizes = {"dim": 32, "hidden_dim": 48, "n_heads": 2, "max_position_embeddings": 16, **SIZES}
    config = transformers.DistilBertConfig(n_layers=2, initializer_range=0.2, **sizes)
    return transformers.DistilBertForSequenceClassification(config).eval()


def t5():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "decoder_start_token_id": 0, **SIZES}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(num_layers=1, **sizes)
    ).eval()


def batch_for(build, n=24, length=9):
    ids = torch.randint(1, 30, (n, length))
    mask = (torch.arange(length) < torch.randint(3, length + 1, (n, 1))).long()
    labels = ids[:, 0] % 2 if build is bert else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("build", [gpt2, llama, bert, t5])
def test_a_model_is_compressed_retrained_and_loaded(build, tmp_path):
    model, batch = build(), batch_for(build)
    assert tn.evaluate(model, batch).loss == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    small = tn.tensorize(model, [batch, batch_for(build, 5, 12)], keep=0.7, **QUIET)
    assert count(small) <= 0.7 * count(model)
    if build is gpt2:
        assert small.lm_head.weight is small.transformer.wte.weight
        assert small.generate(batch["input_ids"][:1], max_new_tokens=2, min_new_tokens=2).shape == (
            1,
            11,
        )
    small = tn.prune_and_retrain(small, batch, keep=0.9, final_epochs=1, **QUIET).model
    tn.save(small, tmp_path / "small")
    loaded = tn.load(tmp_path / "small", into=build())
    assert count(loaded) == count(small)
    assert torch.equal(loaded(**batch).logits, small(**batch).logits)


@pytest.mark.parametrize("build", [gpt2, bert])
def test_all_forms_of_a_batch_mean_the_same(build):
    model, batch = build(), batch_for(build)
    ids, mask, labels = batch.values()
    rows = [{**{key: it[i] for key, it in batch.items()}, "text": "unused"} for i in range(24)]
    forms = [
        DataLoader(rows, 5),
        DataLoader(TensorDataset(ids, mask, labels), 7),
        ([ids, mask], labels),
    ]
    forms += [
        transformers.BatchEncoding(batch),
        ({"input_ids": ids, "attention_mask": mask}, labels),
    ]
    forms += [{"input_ids": ids, "attention_mask": mask}] * (build is gpt2)
    expected = tn.evaluate(model, batch)
    for found in (tn.evaluate(model, it) for it in forms):
        assert (found.loss, found.accuracy) == pytest.approx((expected.loss, expected.accuracy))


def test_ids_and_masks_reach_a_model_that_takes_them_as_any_keyword():
    class Wrapper(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask=None, **options):
            return super().forward(input_ids, attention_mask=attention_mask, **options)

    model, batch = Wrapper(gpt2().config).eval(), batch_for(gpt2)
    batch["position_ids"] = torch.randint(16, batch["input_ids"].shape)
    found = tn.evaluate(model, {**batch, "idx": torch.arange(24)}).loss
    assert found == pytest.approx(model(**batch).loss.item(), rel=1e-6)


def test_ambiguous_batches_are_refused():
    ids, mask, _ = batch_for(gpt2).values()
    with pytest.raises(ValueError, match="padding mask from labels"):
        tn.evaluate(gpt2(), (ids, mask))
    with pytest.raises(ValueError, match="shifted already"):
        tn.evaluate(gpt2(), (ids[:, :-1], ids[:, 1:]))


@pytest.mark.parametrize("build", [gpt2, bert])
def test_what_padding_holds_changes_nothing(build):
    model, batch = build().double(), batch_for(build)
    del batch["labels"]
    other = {**batch, "input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 7)}
    results = [
        tn.tensorize(model, it, keep=0.6, structure="low_rank", **QUIET) for it in (batch, other)
    ]
    assert_near(*[it(**batch).logits for it in results], 1e-5)
    losses = [
        tn.fit(
            a.requires_grad_(),
            b,
            teacher=model,
            epochs=1,
            validation=0.5,
            seed=0,
            lr=1e-12,
            **QUIET,
        ).val_loss
        for a, b in zip(results, (batch, other), strict=True)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_distilling_needs_no_labels():
    model, ids = gpt2(), torch.randint(30, (64, 8))
    for parameter in model.transformer.h.parameters():
        parameter.data *= 4 if parameter.ndim == 2 else 1
    small = tn.tensorize(model, ids, keep=0.3, **QUIET)
    history = tn.fit(small, ids, teacher=model, epochs=6, validation=0.25, **QUIET)
    assert history.val_loss[-1] < history.val_loss[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays(dtype):
    model, batch = gpt2(), batch_for(gpt2)
    expected = tn.tensorize(model, batch, keep=0.7, **QUIET)(**batch).logits
    small = tn.tensorize(model.to(dtype), batch, keep=0.7, **QUIET)
    assert {it.dtype for it in small.parameters()} == {dtype}
    assert_near(small(**batch).logits, expected, 0.1)


def test_a_timm_network_takes_named_images():
    model = timm.create_model("test_resnet", num_classes=4).eval()
    batch = {"pixel_values": torch.rand(16, 3, 32, 32), "label": torch.randint(4, (16,))}
    small = tn.tensorize(model, batch, keep=0.5, **QUIET)
    assert count(small) <= count(model) / 2
    assert tn.evaluate(small, batch).loss == pytest.approx(tn.evaluate(model, batch).loss, rel=0.05)
