"""Several models that answer together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tnlib.graph.network import Explanation
from tnlib.sizes import positive


class Ensemble(nn.Module):
    """The mean of the outputs of some models, which take the same input.

    It trains, prunes, saves and is explained as one model.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        positive("the number of members", len(members))
        self.members = nn.ModuleList(members)

    @property
    def embedding(self) -> object:
        """That of the first member, which tells ``fit`` what inputs there may be."""
        return getattr(self.members[0], "embedding", None)

    @property
    def n_samples_to_adapt(self) -> int:
        """The most that a member wants."""
        return max(getattr(it, "n_samples_to_adapt", 1) for it in self.members)

    def adapt_to(self, x: object) -> None:
        """Let every member adapt that can."""
        for adapt in filter(None, (getattr(it, "adapt_to", None) for it in self.members)):
            adapt(x)

    def explain(self, batch_size: int = 64) -> Explanation:
        """Describe the plan of each member that has one."""
        plans = [
            f"member {number}\n{explain(batch_size=batch_size)}"
            for number, member in enumerate(self.members)
            if (explain := getattr(member, "explain", None))
        ]
        return Explanation("\n\n".join(plans))

    def forward(self, x: object) -> Tensor:
        """Return the mean of the members' outputs."""
        return torch.stack([member(x) for member in self.members]).mean(0)
