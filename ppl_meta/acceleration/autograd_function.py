"""Run a recording as one autograd operation. `tracing.py` describes its four rounds."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ppl_meta.acceleration.partition import Tape
from ppl_meta.acceleration.tracing import Recording


def apply_recording(recording: Recording, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the outputs of `recording` for `inputs`, differentiable to the order that was recorded."""
    if len(recording.stages) > 1:
        return _RegionFunction.apply(recording, *inputs)[:-1]
    with torch.no_grad():
        return recording.stages[0](recording.constants, _detach_all(inputs))[0]


def _detach_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Detach `tensors`, which keeps the tape out of the autograd graph."""
    return [tensor.detach() for tensor in tensors]


class _RegionFunction(torch.autograd.Function):
    """Round 1, and in its backward round 2 or round 4.

    Round 4 needs what round 3 computes, so round 3 leaves its tape in `round_3_tapes`. Round 4 must
    also run later, so there is one more, empty output: `order_token`. Round 3 gives that token a gradient,
    for which autograd waits.
    """

    @staticmethod
    def forward(ctx: Any, recording: Recording, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, ctx.tape = recording.stages[0](recording.constants, _detach_all(inputs))
        outputs, order_token = _detach_all(results), inputs[0].new_empty(0, dtype=torch.float32)
        ctx.recording, ctx.round_3_tapes = recording, []
        ctx.save_for_backward(order_token)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(outputs, (not flag for flag in recording.output_gradient_mask)))
        return *outputs, order_token

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        recording, stages = ctx.recording, ctx.recording.stages
        differentiable = compress(cotangents, recording.output_gradient_mask)
        output_cotangents = [
            recording.get_zero_cotangent(index) if cotangent is None else cotangent
            for index, cotangent in enumerate(differentiable)
        ]
        if ctx.round_3_tapes:
            gradients, _ = stages[3](ctx.round_3_tapes.pop(), _detach_all(output_cotangents))
            assert not ctx.round_3_tapes, "a region's gradient was taken twice with create_graph"
        elif torch.is_grad_enabled() and len(stages) > 2:
            gradients = _RegionGradientFunction.apply(
                recording, ctx.tape, ctx.round_3_tapes, *ctx.saved_tensors, *output_cotangents
            )
        else:
            gradients, _ = stages[1](ctx.tape, _detach_all(output_cotangents))
        remaining = iter(gradients)
        return None, *(
            next(remaining) if has_gradient else None for has_gradient in recording.input_gradient_mask
        )


class _RegionGradientFunction(torch.autograd.Function):
    """Round 2, and in its backward round 3."""

    @staticmethod
    def forward(
        ctx: Any,
        recording: Recording,
        tape: Tape,
        round_3_tapes: list[Tape],
        order_token: Tensor,
        *output_cotangents: Tensor,
    ) -> tuple[Tensor, ...]:
        gradients, ctx.tape = recording.stages[1](tape, _detach_all(output_cotangents))
        ctx.recording, ctx.round_3_tapes, ctx.order_token = recording, round_3_tapes, order_token.detach()
        return tuple(_detach_all(gradients))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        gradients, tape = ctx.recording.stages[2](ctx.tape, _detach_all(cotangents))
        ctx.round_3_tapes.append(tape)
        del ctx.tape
        return None, None, None, ctx.order_token, *gradients
