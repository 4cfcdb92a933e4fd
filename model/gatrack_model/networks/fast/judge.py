"""Whether a box is on the target: what tells one object from another, and the score from that."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatrack_model.networks.fast import corners
from gatrack_model.networks.fast.backbone import FEATURE_CHANNELS

IDENTITY = 64
_CUES, _WIDTH = 19, 64


def unit(vectors: Tensor) -> Tensor:
    # The mean keeps the sum of squares inside half precision's range.
    width = vectors.shape[-1]
    return functional.rms_norm(vectors, (width,), vectors.new_full((width,), width**-0.5), 1e-4)


class Identity(nn.Module):
    """One unit vector for an object, from the nodes that show it."""

    def __init__(self) -> None:
        super().__init__()
        self.traits = nn.Sequential(nn.Linear(FEATURE_CHANNELS, IDENTITY), nn.ReLU())
        self.embed = nn.Linear(2 * IDENTITY, IDENTITY)

    def forward(self, traits: Tensor, shown: Tensor, offsets: Tensor) -> Tensor:
        """The upper and lower halves count apart, as a shirt and trousers do."""
        lower = (offsets[..., 1:] / 8).sigmoid()
        halves = shown * torch.cat([1 - lower, lower], -1)
        means = (halves / (halves.sum(1, keepdim=True) + 0.05)).mT @ traits
        return unit(self.embed(means.flatten(1)).float())


class Judge(nn.Module):
    """Corrects the logit of a box's overlap to two others: `Finding.chance` and `Finding.clear`."""

    def __init__(self) -> None:
        super().__init__()
        self.from_summary = nn.Linear(2 * corners.WIDTH, _WIDTH)
        self.from_cues = nn.Linear(_CUES, _WIDTH, bias=False)
        self.hidden = nn.Sequential(nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())
        self.to_corrections = nn.Linear(_WIDTH, 2)
        for parameter in self.to_corrections.parameters():
            nn.init.zeros_(parameter)

    def forward(self, summary: Tensor, cues: Tensor) -> Tensor:
        """`summary` is the corner stage's, and `cues` lie mostly between 0 and 1."""
        with torch.autocast(cues.device.type, enabled=False):
            hidden = self.from_summary(summary.float()) + self.from_cues(4 * cues.float() - 2)
            corrections: Tensor = self.to_corrections(self.hidden(hidden))
            return corrections
