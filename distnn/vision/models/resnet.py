"""Residual networks (He, Zhang, Ren and Sun), with their grouped and wide variants."""

from collections.abc import Callable, Sequence
from typing import Any

from distnn import Tensor, nn
from distnn.vision.models.registry import register

Norm = Callable[[int], nn.Module]


def conv3x3(in_planes: int, out_planes: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 3, stride, dilation, dilation, groups, bias=False)


def conv1x1(in_planes: int, out_planes: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 1, stride, bias=False)


class _Block(nn.Module):
    """relu(branch(x) + x). `downsample` gives x the branch's shape."""

    expansion = 1  # output channels for each of `planes`

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        self.stride = stride
        self._build(inplanes, planes, groups, base_width, dilation, norm_layer or nn.BatchNorm2d)
        self.downsample = downsample

    def _build(self, inplanes: int, planes: int, groups: int, base_width: int, dilation: int, norm: Norm) -> None:
        raise NotImplementedError

    def _branch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self._branch(x) + (x if self.downsample is None else self.downsample(x)))


class BasicBlock(_Block):
    """Two 3x3 convolutions."""

    def _build(self, inplanes: int, planes: int, groups: int, base_width: int, dilation: int, norm: Norm) -> None:
        if (groups, base_width) != (1, 64):
            raise ValueError(f"BasicBlock only supports groups=1 and base_width=64, not {groups} and {base_width}")
        if dilation > 1:
            raise NotImplementedError(f"BasicBlock does not support dilation, but got {dilation}")
        self.conv1, self.bn1 = conv3x3(inplanes, planes, self.stride), norm(planes)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = conv3x3(planes, planes), norm(planes)

    def _branch(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))


class Bottleneck(_Block):
    """A 3x3 convolution, which has the stride, between 1x1 convolutions that narrow and widen."""

    expansion = 4

    def _build(self, inplanes: int, planes: int, groups: int, base_width: int, dilation: int, norm: Norm) -> None:
        width, outputs = planes * base_width // 64 * groups, planes * self.expansion
        self.conv1, self.bn1 = conv1x1(inplanes, width), norm(width)
        self.conv2, self.bn2 = conv3x3(width, width, self.stride, groups, dilation), norm(width)
        self.conv3, self.bn3 = conv1x1(width, outputs), norm(outputs)
        self.relu = nn.ReLU(inplace=True)

    def _branch(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.relu(self.bn2(self.conv2(x)))
        return self.bn3(self.conv3(x))


class ResNet(nn.Module):
    """Images (batch, 3, H, W) give logits (batch, num_classes). `layers` counts the blocks of the four stages."""

    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        dilates = (False,) * 3 if replace_stride_with_dilation is None else replace_stride_with_dilation
        if len(dilates) != 3:
            raise ValueError(f"replace_stride_with_dilation should be None or have 3 elements, but got {dilates}")
        self._norm_layer = norm_layer or nn.BatchNorm2d
        self.inplanes, self.dilation, self.groups, self.base_width = 64, 1, groups, width_per_group
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False), self._norm_layer(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = self._make_layer(block, 64, layers[0])
        self.layer2 = self._make_layer(block, 128, layers[1], 2, dilates[0])
        self.layer3 = self._make_layer(block, 256, layers[2], 2, dilates[1])
        self.layer4 = self._make_layer(block, 512, layers[3], 2, dilates[2])
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d((1, 1)), nn.Linear(self.inplanes, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, _Block):
                last_norm = module.bn3 if isinstance(module, Bottleneck) else module.bn2
                if last_norm.weight is not None:
                    nn.init.zeros_(last_norm.weight)

    def _make_layer(self, block: Any, planes: int, blocks: int, stride: int = 1, dilate: bool = False) -> nn.Sequential:
        inputs, outputs, norm = self.inplanes, planes * block.expansion, self._norm_layer
        first_dilation, self.inplanes, shortcut = self.dilation, outputs, None
        if dilate:
            self.dilation, stride = self.dilation * stride, 1
        if stride != 1 or inputs != outputs:
            shortcut = nn.Sequential(conv1x1(inputs, outputs, stride), norm(outputs))
        shared = {"groups": self.groups, "base_width": self.base_width, "norm_layer": norm}
        return nn.Sequential(
            block(inputs, planes, stride, shortcut, dilation=first_dilation, **shared),
            *[block(outputs, planes, dilation=self.dilation, **shared) for _ in range(1, blocks)],
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))  # (batch, 64, H / 4, W / 4)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))  # (batch, 512 or 2048, H / 32, W / 32)
        return self.fc(self.avgpool(x).flatten(1))


resnet18 = register("resnet18", ResNet, BasicBlock, (2, 2, 2, 2))
resnet34 = register("resnet34", ResNet, BasicBlock, (3, 4, 6, 3))
resnet50 = register("resnet50", ResNet, Bottleneck, (3, 4, 6, 3))
resnet101 = register("resnet101", ResNet, Bottleneck, (3, 4, 23, 3))
resnet152 = register("resnet152", ResNet, Bottleneck, (3, 8, 36, 3))
resnext50_32x4d = register("resnext50_32x4d", ResNet, Bottleneck, (3, 4, 6, 3), groups=32, width_per_group=4)
resnext101_32x8d = register("resnext101_32x8d", ResNet, Bottleneck, (3, 4, 23, 3), groups=32, width_per_group=8)
wide_resnet50_2 = register("wide_resnet50_2", ResNet, Bottleneck, (3, 4, 6, 3), width_per_group=128)
wide_resnet101_2 = register("wide_resnet101_2", ResNet, Bottleneck, (3, 4, 23, 3), width_per_group=128)
