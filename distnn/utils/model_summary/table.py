"""A summary's totals, and its text."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from distnn.utils.model_summary.layers import LayerInfo, own_parameters

COLUMNS = {
    "input_size": "Input Shape",
    "output_size": "Output Shape",
    "num_params": "Param #",
    "params_percent": "Param %",
    "kernel_size": "Kernel Shape",
    "mult_adds": "Mult-Adds",
    "trainable": "Trainable",
}
ROW_SETTINGS = ("depth", "var_names", "ascii_only", "hide_recursive_layers")
_NONE = "--"


@dataclasses.dataclass
class Layout:
    columns: Sequence[str]
    column_width: int
    depth: int
    row_settings: Collection[str]
    lists_parameters: bool


class ModelStatistics:
    """Sizes are in bytes. `summary_list` has a row for each call at every depth, and `repr` gives the table."""

    def __init__(self, root: LayerInfo, input_size: list[Any], total_input: int, layout: Layout) -> None:
        self.summary_list, self.input_size, self.total_input = list(root.walk()), input_size, total_input
        self._layout = layout
        parameters = list(root.module.parameters())
        self.total_params = sum(x.numel() for x in parameters)
        self.trainable_params = sum(x.numel() for x in parameters if x.requires_grad)
        self.total_param_bytes = sum(x.numel() * x.element_size() for x in parameters)
        self.total_mult_adds = root.macs
        # torchinfo's estimate: the output of each innermost layer with parameters, and its gradient.
        self.total_output_bytes = sum(
            2 * row.output_bytes
            for row in self.summary_list
            if row.output_bytes and not any(part.output_bytes for part in list(row.walk())[1:]) and row.num_params
        )

    @staticmethod
    def to_megabytes(num: int) -> float:
        return num / 1e6

    def __repr__(self) -> str:
        layout = self._layout
        settings = layout.row_settings
        title = f"Layer (type{' (var_name)' * ('var_names' in settings)}{':depth-idx' * ('depth' in settings)})"
        lines = [(title, COLUMNS)]
        for row in self.summary_list:
            if row.depth <= layout.depth and not (row.is_recursive and "hide_recursive_layers" in settings):
                lines.append((self._label(row), self._cells(row)))
                if layout.lists_parameters:
                    lines += self._parameter_lines(row)
        width = max(40, 5 * math.ceil(max(len(label) for label, _ in lines) / 5))
        header, *body = (
            " ".join([label.ljust(width), *(cells.get(x, "").ljust(layout.column_width) for x in layout.columns)])
            for label, cells in lines
        )
        rule = "=" * (width + len(layout.columns) * layout.column_width)
        return "\n".join(map(str.rstrip, [rule, header, rule, *body, rule, *self._totals(rule), rule]))

    def _branch(self, depth: int) -> str:
        trunk, first, later = ("|", "+ ", "+ ") if "ascii_only" in self._layout.row_settings else ("│", "├─", "└─")
        return first * depth if depth < 2 else f"{trunk}    " * (depth - 1) + later

    def _label(self, row: LayerInfo) -> str:
        label = self._branch(row.depth) + row.class_name
        if "var_names" in self._layout.row_settings:
            label += f" ({row.var_name})"
        if "depth" in self._layout.row_settings and row.depth:
            label += f": {row.depth}-{row.depth_index}"
        return label

    def _cells(self, row: LayerInfo) -> dict[str, str]:
        """A row at the deepest level shown also speaks for those below it."""
        covered = list(row.walk()) if row.depth == self._layout.depth else [row]
        parameters = [x for part in covered for x in part.counted.values()]
        count, macs = sum(x.numel() for x in parameters), sum(part.own_macs for part in covered)
        if count:
            number = f"{count:,}" if any(x.requires_grad for x in parameters) else f"({count:,})"
            percent = f"{count / self.total_params:7.2%}"
        elif row.num_params and (row.is_recursive or any(own_parameters(part.module) for part in covered)):
            number = percent = "(recursive)"
        else:
            number = percent = _NONE
        trainable = {x.requires_grad for x in row.module.parameters()}
        kernel = getattr(row.module, "kernel_size", None)
        return {
            "input_size": str(row.input_size or _NONE),
            "output_size": str(row.output_size or _NONE),
            "num_params": number,
            "params_percent": percent,
            "kernel_size": str(list(kernel) if isinstance(kernel, tuple) else kernel or _NONE),
            "mult_adds": f"{macs:,}" if macs else _NONE,
            "trainable": "Partial" if len(trainable) > 1 else str(next(iter(trainable), _NONE)),
        }

    def _parameter_lines(self, row: LayerInfo) -> list[tuple[str, dict[str, str]]]:
        return [
            (self._branch(row.depth + 1) + name, {"kernel_size": str(list(x.shape)), "num_params": f"{x.numel():,}"})
            for name, x in row.counted.items()
        ]

    def _totals(self, rule: str) -> list[str]:
        lines = [
            f"Total params: {self.total_params:,}",
            f"Trainable params: {self.trainable_params:,}",
            f"Non-trainable params: {self.total_params - self.trainable_params:,}",
        ]
        if not self.input_size:
            return lines
        macs = self.total_mult_adds
        unit, scale = ("T", 1e12) if macs >= 1e12 else ("G", 1e9) if macs >= 1e9 else ("M", 1e6)
        sizes = {
            "Input size": self.total_input,
            "Forward/backward pass size": self.total_output_bytes,
            "Params size": self.total_param_bytes,
        }
        sizes["Estimated Total Size"] = sum(sizes.values())
        lines += [f"Total mult-adds ({unit}): {macs / scale:,.2f}", rule]
        return lines + [f"{name} (MB): {self.to_megabytes(size):.2f}" for name, size in sizes.items()]
