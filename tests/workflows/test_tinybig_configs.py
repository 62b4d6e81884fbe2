"""tinyBIG's configuration files."""

import contextlib
import copy
import json

import pytest
import torch
import yaml

import tnlib as tn
from tests import peers
from tests.helpers import assert_near
from tnlib.cli import main
from tnlib.interop import tinybig_classes


def part(path, kind="function", **parameters):
    return {f"{kind}_class": path, f"{kind}_parameters": parameters}


def layer(m, n, expansion, reconciliation, **more):
    head = {
        "data_transformation_configs": expansion,
        "parameter_fabrication_configs": reconciliation,
    }
    head |= {"remainder_configs": part("tinybig.remainder.zero_remainder"), **more}
    heads = [part("tinybig.module.rpn_head", "head", l=None, **head)]
    return part("tinybig.module.rpn_layer", "layer", m=m, n=n, width=1, head_configs=heads)


def taylor(**more):
    return part("tinybig.expansion.taylor_expansion", d=2, **more)


FULL = part("tinybig.reconciliation.identity_reconciliation")
LAYERS = [
    layer(
        64,
        6,
        taylor(postprocess_function_configs=[part("torch.nn.LayerNorm", normalized_shape=4160)]),
        part("tinybig.reconciliation.dual_lphm_reconciliation", p=2, q=64, r=3, enable_bias=True),
        output_process_function_configs=part("torch.nn.BatchNorm1d", num_features=6, device="mps"),
    ),
    layer(
        6,
        6,
        part(
            "tinybig.expansion.extended_expansion",
            composition_function_configs=[
                part("tinybig.expansion.bspline_expansion", t=4),
                taylor(),
            ],
        ),
        part("tinybig.reconciliation.lorr_reconciliation", r=2),
        remainder_configs=part(
            "tinybig.remainder.linear_remainder", activation_functions="torch.nn.functional.silu"
        ),
    ),
    layer(6, 10, part("tinybig.expansion.identity_expansion"), FULL),
]


def contents(layers=LAYERS, **more):
    more = more or {"depth": len(layers)}
    learner = {
        "n_epochs": 2,
        "optimizer_configs": part("torch.optim.AdamW", "optimizer", lr=0.01),
        "lr_scheduler_configs": part(
            "torch.optim.lr_scheduler.ExponentialLR", "lr_scheduler", gamma=0.5
        ),
        "loss_configs": part("torch.nn.CrossEntropyLoss", "loss", label_smoothing=0.1),
    }
    found = {
        "device": "mps",
        "data_configs": part("tinybig.data.mnist", "data", train_batch_size=50),
        "learner_configs": part("tinybig.learner.backward_learner", "learner", **learner),
        "model_configs": part("tinybig.model.rpn", "model", layer_configs=layers, **more),
    }
    return copy.deepcopy({"configurations": found})


def written(folder, text, name="model.yaml", encoding="utf-8"):
    (folder / name).write_text(text if isinstance(text, str) else yaml.dump(text), encoding)
    return folder / name


def check_against_the_peer(folder, described, m):
    ours = tn.interop.from_tinybig_config(written(folder, described))
    parameters = json.loads(json.dumps(described).replace('"mps"', '"cpu"'))["configurations"]
    with contextlib.redirect_stdout(None):
        theirs = peers.tinybig().model.rpn(**parameters["model_configs"]["model_parameters"])
    x = torch.rand(9, m) * 0.8 + 0.1
    theirs(x)  # So that a batch norm has statistics.
    assert_near(
        tn.interop.load_tinybig(ours, theirs.state_dict()).eval()(x), theirs.eval()(x), 1e-4
    )


@peers.needs_tinybig
def test_a_file_with_the_peers_weights_gives_its_outputs(tmp_path):
    check_against_the_peer(tmp_path, contents(depth=4, depth_alloc=[1, 2, 1]), 64)


@peers.needs_tinybig
def test_each_expansion_has_the_peers_defaults(tmp_path):
    peer, left = peers.tinybig(), set(tinybig_classes.EXPANSIONS)
    differ = ("laguerre", "nested", "extended", "combinatorial_e", "beta", "shannon", "meyer")
    for module in ("expansion", "compression"):
        for name in dir(getattr(peer, module)):
            if (key := name.replace("_", "")) in left and not name.startswith(differ):
                own = part(f"tinybig.{module}.{name}", **{"c": 2.0} if "linear" in name else {})
                check_against_the_peer(tmp_path, contents([layer(4, 2, own, FULL)]), 4)
            left.discard(key)
    assert not left


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["yml", "JSON"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, suffix):
    described = contents(name="modèle", depth=3.0, depth_alloc=["1", 1.0, 1])
    as_json = json.dumps(described, indent="\t", ensure_ascii=False)
    text = (as_json if suffix == "JSON" else yaml.dump(described, allow_unicode=True)).replace(
        "0.01", "1e-2"
    )
    path = written(tmp_path, text.replace("\n", "\r\n"), f"model.{suffix}", encoding)
    assert len(tn.interop.from_tinybig_config(path).layers) == 3
    assert tn.interop.tinybig_config.recipe_of(path)["optimizer"].keywords == {"lr": 0.01}


def test_the_command_trains_as_the_file_says(tmp_path, monkeypatch):
    calls, fit = [], tn.fit
    monkeypatch.setattr(
        tn, "fit", lambda *given, **options: calls.append((options, fit(*given, **options)))
    )
    line = f"train --config {written(tmp_path, contents())} --data digits -q -o {tmp_path / 'rpn'}"
    assert main(line.split()) == 0
    ((options, history),) = calls
    assert (options["batch_size"], options["loss"].label_smoothing) == (50, 0.1)
    assert history.lr == [0.01, 0.005]
    assert len(tn.load(tmp_path / "rpn").layers) == 3


def test_a_wrong_rate_is_refused_with_its_place(tmp_path):
    path = written(tmp_path, yaml.dump(contents()).replace("0.01", "abc"))
    with pytest.raises(ValueError, match=r"model\.yaml > learner_configs > optimizer_configs"):
        tn.interop.tinybig_config.recipe_of(path)


LAUGHS = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(30)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (contents([layer(4, 2, part("os.system", command="x"), FULL)]), "'os.system'"),
        (contents([layer(4, 2, taylor(order=3), FULL)]), "layer 1 > head 1 .* key 'order'"),
        (contents([layer(4, 2, taylor(preprocess_functions="eval"), FULL)]), "got 'eval'"),
        (contents(depth=2), "do not fit"),
        (contents(LAYERS[1:2], depth=10**9), "from 1 to 256"),
        (contents([layer(15_000, 15_000, None, FULL)], depth=9), "limit is 1,000,000,000"),
        ("a: !!python/object/apply:os.getcwd []", "cannot read"),
        ("a: &a [*a]", "refers to itself"),
        (LAUGHS, "more than 100,000"),
        ("[" * 50_000, "cannot read"),
        ("a: 1\na: 2", "'a' occurs twice"),
        ("#" * 600_000, "larger than"),
        ("", "must hold keys"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        tn.interop.from_tinybig_config(written(tmp_path, text))
