"""The libraries that tnlib is compared with, as black boxes."""

import contextlib
import importlib.util
import io
import sys
from unittest.mock import MagicMock

import pytest

needs_tinybig = pytest.mark.skipif(not importlib.util.find_spec("tinybig"), reason="needs tinyBIG")


def tinybig():
    """Import tinyBIG without its data loaders, which current Pythons cannot parse."""
    sys.modules["tinybig.data"] = sys.modules["tinybig.data.base_data"] = MagicMock()
    import tinybig

    return tinybig


def tinybig_model(layers):
    """Build a model from ``(m, n, expansion, reconciliation, more options)`` for each layer."""
    peer = tinybig()
    built = []
    with contextlib.redirect_stdout(io.StringIO()):
        for m, n, expansion, reconciliation, options in layers:
            parts = {"data_transformation": expansion, "parameter_fabrication": reconciliation}
            head = peer.module.rpn_head(
                m=m, n=n, **parts, **{"remainder": peer.remainder.zero_remainder(), **options}
            )
            built.append(peer.module.rpn_layer(m=m, n=n, heads=[head]))
        return peer.model.rpn(layers=built)


def tinybig_taylor(sizes, r=5):
    """Build normalized order-2 Taylor layers with dual LPHM weights, from ``(m, n, p, q)``."""
    peer = tinybig()
    expand, weigh = peer.expansion.taylor_expansion, peer.reconciliation.dual_lphm_reconciliation
    return tinybig_model(
        [
            (m, n, expand(d=2, postprocess_functions="layer_norm"), weigh(p=p, q=q, r=r), {})
            for m, n, p, q in sizes
        ]
    )


QUICKSTART = [(784, 64, 8, 784), (64, 64, 8, 64), (64, 10, 2, 64)]
