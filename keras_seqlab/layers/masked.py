"""Keras's convolutions and poolings on padded sequences."""

from typing import Any, Self

import keras
import numpy as np
from keras import layers, ops

from keras_seqlab import _checks, _export, _masks
from keras_seqlab._config import register
from keras_seqlab._types import Config, Shape, Tensor
from keras_seqlab.layers import _remat, _settings
from keras_seqlab.layers.recurrent.state import warn_of_cut_windows

CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.SeparableConv1D, layers.SeparableConv2D),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose)
_GLOBAL_MAXIMA = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D)
_GLOBAL_AVERAGES = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)
_MAXIMA = (layers.MaxPooling1D, layers.MaxPooling2D, *_GLOBAL_MAXIMA)
_AVERAGES = (layers.AveragePooling1D, layers.AveragePooling2D, *_GLOBAL_AVERAGES)
_GLOBAL = (*_GLOBAL_MAXIMA, *_GLOBAL_AVERAGES)
_SUPPORTED = (*CONVOLUTIONS, *_TRANSPOSED, *_MAXIMA, *_AVERAGES, layers.Reshape)


@register
class Masked(keras.Layer):
    """Carries a mask through a convolution or a pooling: `y[i] = layer(x[i] without its padding)`.

    Each sequence gets the result that the layer would give it alone, with any stride, dilation and padding
    mode, wherever the sequence's padding is and whatever values it holds. A layer that keeps the length
    leaves each time step in its place. After any other layer the results come first and the padding last, and
    a sequence that is too short for one window is all padding. As in Keras, the padded batch must be long
    enough for one window. The output is zero at padding. The weights are the wrapped layer's.

    Time is axis 1, so pass an image as (batch, width, height, channels). Its mask has the shape (batch,
    width, height), which `Masking` produces and `BatchNormalization` needs. A column is padding if all its
    pixels are masked. `Masking` masks zeros, so give the image's background another value.
    `Masked(Reshape((-1, height * channels)))` then turns each column into one time step.

    Args:
        layer: One of Keras's 1-D or 2-D convolutions (plain, separable, depthwise or transposed), a max or
            average pooling (also a global one), or a `Reshape` that keeps the time axis.

    Call arguments:
        inputs: (batch, time, features) or (batch, time, height, channels).
        mask: (batch, time) or (batch, time, height), false at padding. By default, the mask of `inputs`.

    Example:
        >>> x = keras.layers.Masking()(np.array([[[1.0], [3.0], [5.0], [0.0]]]))
        >>> pooling = keras.layers.AveragePooling1D(2, padding="same")
        >>> keras.ops.convert_to_numpy(ksl.layers.Masked(pooling)(x)).tolist()
        [[[2.0], [5.0]]]
    """

    rematerialized_call = _remat.rematerialized_call

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        _check_supported(layer)
        super().__init__(**{"dtype": layer.dtype_policy} | kwargs)
        self.layer = layer
        if not self.trainable:  # Keras does not pass the constructor's argument on
            layer.trainable = False

    def build(self, inputs_shape: Shape) -> None:
        self.compute_output_shape(inputs_shape)
        if not self.layer.built:
            self.layer.build(inputs_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return self.layer(inputs)
        _export.check(self)
        mask = _masks.resolve(inputs, of_steps(mask))
        if isinstance(self.layer, layers.Reshape):
            outputs = self.layer(_masks.zero_padding(inputs, mask))
        else:
            outputs = self._on_real_steps(inputs, mask)
        if isinstance(self.layer, _GLOBAL):
            return _masks.zero_padding(outputs, ops.any(mask, axis=1))
        if self._keeps_the_length and not isinstance(self.layer, layers.Reshape):
            outputs = _masks.gather_steps(outputs, _masks.positions(inputs, mask))
        output_mask = self.compute_mask(inputs, mask)
        # Keras overlooks a mask that is passed by position.
        return _masks.attach(_masks.zero_padding(outputs, output_mask), output_mask)

    def _on_real_steps(self, inputs: Tensor, mask: Tensor) -> Tensor:
        inputs, real = _masks.real_first(inputs, mask), _leading(mask)
        if not isinstance(self.layer, (*_GLOBAL, *_TRANSPOSED)):
            warn_of_cut_windows(self, self._stride, inputs, mask)
            if self.layer.padding == "same" and self._stride > 1:
                inputs, real = self._aligned(inputs, real)
        if isinstance(self.layer, _MAXIMA):
            return self.layer(_masks.select(real, inputs, ops.cast(-np.inf, inputs.dtype)))
        inputs = _masks.zero_padding(inputs, real)
        if not isinstance(self.layer, _AVERAGES):
            return self.layer(inputs)
        real_share = self._average(_masks.zero_padding(ops.ones_like(inputs[..., :1]), real))
        return self._average(inputs) / ops.where(real_share > 0, real_share, ops.ones_like(real_share))

    def _average(self, inputs: Tensor) -> Tensor:
        if isinstance(self.layer, _GLOBAL) or self.layer.padding == "valid":
            return self.layer(inputs)
        # On PyTorch, Keras 3.15 counts an edge twice. Between margins of zeros, the edges weigh nothing.
        sizes = self.layer.pool_size
        margins = [(size * stride,) * 2 for size, stride in zip(sizes, self.layer.strides, strict=True)]
        pooled = self.layer(ops.pad(inputs, [(0, 0), *margins, (0, 0)]))
        return pooled[:, *(slice(size, -size) for size in sizes)]

    def _aligned(self, inputs: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Shifts each sequence so that the layer's windows fall on it as they would if it were alone.

        Under "same" the layer pads the front by half of what the last window overhangs, which depends on the
        length. It is least where the stride divides the length, so the batch gets such a length.
        """
        stride, span, time = self._stride, self._span, ops.shape(inputs)[1]
        lengths = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
        in_last_stride = ops.mod(lengths + stride - 1, stride) + 1
        shifts = ops.maximum(span - in_last_stride, 0) // 2 - max(span - stride, 0) // 2
        sources = ops.arange((time + stride - 1) // stride * stride, dtype="int32") - shifts
        real = ops.logical_and(sources >= 0, sources < lengths)
        return _masks.gather_steps(inputs, _masks.zero_padding(sources, real)), real

    @property
    def _keeps_the_length(self) -> bool:
        if isinstance(self.layer, layers.Reshape):
            return True
        is_plain = self._stride == 1 and getattr(self.layer, "output_padding", None) is None
        return is_plain and (self.layer.padding != "valid" or self._span == 1)

    @property
    def _stride(self) -> int:
        return self.layer.strides[0]

    @property
    def _span(self) -> int:
        return span_of(self.layer)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None or isinstance(self.layer, _GLOBAL):
            return None
        mask = of_steps(previous_mask)
        # From a length that suits every window, since the true one may be unknown.
        _, time, *others = self.compute_output_shape((None, self._long_enough, *inputs.shape[2:]))
        if not self._keeps_the_length:
            mask = self._of_windows(_leading(mask), time)
        for size in others[:-1]:
            mask = ops.repeat(ops.expand_dims(mask, -1), size, axis=-1)
        return mask

    def _of_windows(self, real: Tensor, steps_of_a_span: int) -> Tensor:
        """The outputs' mask, for sequences with their padding last. Symbolic masks have no length to read."""
        if not isinstance(self.layer, _TRANSPOSED):
            return real[:, self._span - 1 if self.layer.padding == "valid" else 0 :: self._stride]
        real, extra = ops.repeat(real, self._stride, axis=1), steps_of_a_span - self._span * self._stride
        return ops.concatenate([*[real[:, :1]] * extra, real[:, max(-extra, 0) :]], axis=1)

    @property
    def _long_enough(self) -> int:
        if isinstance(self.layer, layers.Reshape):
            return max(self.layer.target_shape[0], 1)
        return self._span

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        if None in tuple(inputs_shape[2:]):
            raise ValueError(
                f"Masked '{self.name}' takes time on axis 1, and needs the later sizes to be known. Received "
                f"shape {tuple(inputs_shape)}. Give an image as (batch, width, height, channels)."
            )
        if not isinstance(self.layer, layers.Reshape):
            return self.layer.compute_output_shape(inputs_shape)
        shape = self.layer.compute_output_shape((None, self._long_enough, *inputs_shape[2:]))
        if len(shape) < 3 or shape[1] != self._long_enough:
            raise ValueError(
                f"Masked '{self.name}' needs a `Reshape` that keeps the time axis, such as "
                f"`Reshape((-1, {np.prod(inputs_shape[2:])}))`. Received: {self.layer.target_shape}."
            )
        if not _checks.shapes_agree(self.layer.target_shape[:1], inputs_shape[1:2]):
            self.layer.compute_output_shape(inputs_shape)  # it raises unless that size is -1
        return (*inputs_shape[:2], *shape[2:])

    def get_config(self) -> Config:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return _settings.wrapper_from(cls, config, "layer")


def span_of(layer: keras.Layer) -> int:
    """The steps from the first of a convolution's or a pooling's window through its last."""
    if isinstance(layer, (*_MAXIMA, *_AVERAGES)):
        return layer.pool_size[0]
    return (layer.kernel_size[0] - 1) * layer.dilation_rate[0] + 1


def of_steps(mask: Tensor) -> Tensor:
    mask = ops.cast(mask, "bool")
    return ops.any(mask, axis=tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


def _leading(mask: Tensor) -> Tensor:
    """The mask of the same sequences with their padding last."""
    lengths = ops.sum(ops.cast(mask, "int32"), axis=1, keepdims=True)
    return ops.less_equal(ops.cumsum(ops.ones_like(mask, dtype="int32"), axis=1, dtype="int32"), lengths)


def _check_supported(layer: Any) -> None:
    if not isinstance(layer, _SUPPORTED):
        raise ValueError(
            "`layer` must be one of Keras's 1-D or 2-D convolutions or poolings, or a `Reshape`. Wrap each "
            "on its own. `Dense`, `Dropout` and normalization layers keep a mask without it. "
            f"Received: {layer!r}"
        )
    if getattr(layer, "data_format", None) == "channels_first":
        raise ValueError(
            f"'{layer.name}' has `data_format='channels_first'`, but `Masked` needs time on axis 1. Move "
            "time there, and use 'channels_last'."
        )
    if layer.activity_regularizer is not None:
        raise ValueError(
            f"The `activity_regularizer` of '{layer.name}' would count the padding. Give it to `Masked`."
        )
