"""Stacks of transformer layers, and the encoder-decoder model."""

import copy
import math
from typing import Any

from distnn.autograd.graph import parents_of
from distnn.autograd.modes import mode
from distnn.core.tensor import Tensor
from distnn.nn import functional as F
from distnn.nn import init
from distnn.nn.functional.multi_head import hiding_mask
from distnn.nn.modules.container import ModuleList
from distnn.nn.modules.module import Module
from distnn.nn.modules.normalization import LayerNorm
from distnn.nn.modules.transformer_layers import Activation, TransformerDecoderLayer, TransformerEncoderLayer
from distnn.ops.creation import full

__all__ = ["Transformer", "TransformerDecoder", "TransformerEncoder"]


def _causal_mask(size: int, device: Any, dtype: Any) -> Tensor:
    return full((size, size), -math.inf, dtype=dtype, device=device).triu(1)


def _is_causal(mask: Tensor | None, hint: bool | None) -> bool:
    if hint is not None or mask is None:
        return bool(hint)
    return mask.ndim == 2 and mask.equal(_causal_mask(len(mask), mask.device, mask.dtype))


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList([copy.deepcopy(layer) for _ in range(num_layers)])
        self.num_layers, self.norm = num_layers, norm


def _is_standard(layer: Module) -> bool:
    """Whether PyTorch would run this layer on nested tensors."""
    if not isinstance(layer, TransformerEncoderLayer) or layer.norm_first or not layer.activation_relu_or_gelu:
        return False
    attention = layer.self_attn
    is_packed = attention._qkv_same_embed_dim and attention.in_proj_bias is not None
    return is_packed and attention.batch_first and attention.num_heads % 2 == 0 and layer.norm1.eps == layer.norm2.eps


class TransformerEncoder(_Stack):
    """Copies of `encoder_layer`, then `norm`.

    With `enable_nested_tensor`, inference gives zeros at padded positions wherever PyTorch's nested tensors do.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _is_standard(encoder_layer)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = hiding_mask(src_key_padding_mask, "src_key_padding_mask", src.dtype)
        mask = hiding_mask(mask, "mask", src.dtype)
        output, is_causal = src, _is_causal(mask, is_causal)
        for layer in self.layers:
            output = layer(output, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
        if padding is not None and mask is None and self._blanks_padding(src, padding):
            output = output.masked_fill(padding.unsqueeze(2) != 0, 0)
        return output if self.norm is None else self.norm(output)

    def _blanks_padding(self, src: Tensor, padding: Tensor) -> bool:
        first = self.layers[0]
        if not self.use_nested_tensor or first.training or src.ndim != 3 or mode.autocast:
            return False
        if parents_of([src, *first.parameters()]):
            return False
        padded = padding != 0
        return not (self.mask_check and (padded[:, :-1] & ~padded[:, 1:]).any())


class TransformerDecoder(_Stack):
    """Copies of `decoder_layer`, then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        output, tgt_is_causal = tgt, _is_causal(hiding_mask(tgt_mask, "tgt_mask", tgt.dtype), tgt_is_causal)
        for layer in self.layers:
            output = layer(
                output, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask, tgt_is_causal=tgt_is_causal,
                memory_is_causal=memory_is_causal,
            )  # fmt: skip
        return output if self.norm is None else self.norm(output)


class Transformer(Module):
    """A source (S, N, E) and a target (T, N, E) give (T, N, E). N may be left out, or come first with `batch_first`."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        common = {"bias": bias, "device": device, "dtype": dtype}

        def stack(kind: Any, layer_kind: Any, count: int) -> Module:
            sizes = (d_model, nhead, dim_feedforward)
            layer = layer_kind(*sizes, dropout, activation, layer_norm_eps, batch_first, norm_first, **common)
            return kind(layer, count, LayerNorm(d_model, layer_norm_eps, **common))

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        batch_axis = 0 if self.batch_first else 1
        if src.ndim == 3 and src.size(batch_axis) != tgt.size(batch_axis):
            raise RuntimeError(f"the batch number of src {list(src.shape)} and tgt {list(tgt.shape)} must be equal")
        if not src.size(-1) == tgt.size(-1) == self.d_model:
            raise RuntimeError(
                f"the feature number of src {list(src.shape)} and tgt {list(tgt.shape)} must be d_model={self.d_model}"
            )
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        return self.decoder(
            tgt, memory, tgt_mask=tgt_mask, memory_mask=memory_mask, tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask, tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )  # fmt: skip

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """(sz, sz): zero where a position may see another, and minus infinity for those that come later."""
        return _causal_mask(sz, device, dtype)
