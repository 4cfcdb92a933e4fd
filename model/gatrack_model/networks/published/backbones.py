"""Torchvision's networks, cut down to a stride of 8. All take (batch, 3, side, side) BGR, 0-255."""

from collections import OrderedDict
from itertools import takewhile

import torch
from torch import Tensor, nn
from torchvision import models

from gatrack_model.networks.published.model import WIDTH
from gatrack_model.tracking.crops import IMAGENET_MEAN_BGR, IMAGENET_STD_BGR


def _reduction(channels: int) -> nn.Sequential:
    """SiamGAT's checkpoints keep this in the backbone, though it follows the template's mask."""
    return nn.Sequential(nn.Conv2d(channels, WIDTH, 1), nn.BatchNorm2d(WIDTH, eps=1e-3))


class Inception(nn.Module):
    """Up to `Mixed_6e`, with a map of 13 cells for a template and 33 for a search."""

    def __init__(self) -> None:
        super().__init__()
        whole = dict(models.Inception3(aux_logits=False, init_weights=False).named_children())
        self._names = [name for name in takewhile("Mixed_7a".__ne__, whole) if name != "maxpool2"]
        for name in self._names:
            self.add_module(name, whole[name])
        self.channel_reduce = _reduction(768)

    def forward(self, images: Tensor) -> Tensor:
        features = images.flip(1) / 127.5 - 1
        for name in self._names:
            features = self.get_submodule(name)(features)
        return features


class AlexNet(nn.Module):
    """With only its first pooling, and trimmed to the maps of `Inception`."""

    def __init__(self) -> None:
        super().__init__()
        self.features = models.AlexNet().features[:-1]
        self.features[5] = nn.Identity()
        self.channel_reduce = _reduction(256)
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN_BGR).view(3, 1, 1), persistent=False)
        self.deviation = nn.Buffer(torch.tensor(IMAGENET_STD_BGR).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.features(((images - self.mean) / self.deviation).flip(1))
        return features[..., 1:-1, 1:-1]


def resnet() -> nn.Sequential:
    """ResNet-50 up to `layer3`, with a map of 15 cells for a template and 31 for a search."""
    whole = models.resnet50(replace_stride_with_dilation=[False, True, False])
    whole.conv1.padding = whole.layer2[0].conv2.padding = (0, 0)
    whole.layer2[0].downsample[0] = nn.Conv2d(256, 512, 3, stride=2, bias=False)
    whole.layer3[0].downsample[0] = nn.Conv2d(512, 1024, 3, padding=1, bias=False)
    return nn.Sequential(OrderedDict(list(whole.named_children())[:-3]))


def as_images(crops: Tensor) -> Tensor:
    return crops.permute(0, 3, 1, 2).float()
