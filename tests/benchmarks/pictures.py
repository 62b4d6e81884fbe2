"""Draws the diagrams of the README and the manual's introduction, into docs/pictures."""

import tnlib as tn
from tests.helpers import ROOT
from tnlib import embeddings, models, rpn

TAYLOR = rpn.TaylorExpansion(2)
NETWORKS = {
    "core": tn.randn((4, 3, 4), True, axes_names=("left", "input", "right"), name="core"),
    "chain": models.MPSLayer(7, out_dim=10, bond_dim=4, embedding=embeddings.Poly(2)),
    "tree": models.Tree(
        [4, 2, 1], [[3, 3, 4], [4, 4, 4], [4, 4, 10]], embedding=embeddings.Poly(2)
    ),
    "grid": models.PEPS(3, 3, 3, 4),
    "head": rpn.RPNHead(784, 64, TAYLOR, rpn.DualLPHMReconciliation(p=8, q=784, r=5)),
}

if __name__ == "__main__":
    for name, network in NETWORKS.items():
        path = ROOT / "docs" / "pictures" / f"{name}.png"
        tn.draw(network).figure.savefig(path, dpi=110, bbox_inches="tight", pad_inches=0)
