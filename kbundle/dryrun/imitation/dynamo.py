"""Hides the dry run from Dynamo: it neither traces its modes, nor guards on them."""

import os
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._C._dynamo.guards import RootGuardManager
from torch._dynamo import convert_frame, guards, trace_rules
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy

from kbundle.dryrun.imitation import memory
from kbundle.dryrun.imitation.lifting import lifted, programs_own
from kbundle.dryrun.imitation.operators import OperatorMode
from kbundle.dryrun.imitation.threads import seeing_operators
from kbundle.hooks.patching import patch
from kbundle.model.errors import DryRunError


def install() -> None:
    trace_rules.SKIP_DIRS.append(os.path.dirname(__file__) + os.sep)
    trace_rules._recompile_re()
    nothing_below = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(OperatorMode.__torch_dispatch__.__code__, nothing_below)
    _lift_while_compiling()
    patch(RootGuardManager, add_torch_function_mode_stack_guard=_guard_modes)
    _guard_sides()
    # Dynamo imports Inductor's CUDA graphs, which import these. The CPU build lacks them.
    vars(torch._C).setdefault("_cuda_CUDAAllocator_AllocatorState", object)
    vars(torch._C).setdefault("_set_cached_tensors_enabled", lambda enabled: None)
    # Dynamo runs some code for real as it traces, such as that which makes an optimiser's state.
    patch(InstructionTranslator, run=seeing_operators()(InstructionTranslator.run))


def _lift_while_compiling() -> None:
    convert = convert_frame.CatchErrorsWrapper.__call__

    def convert_lifted(*args: Any, **kwargs: Any) -> Any:
        try:
            with lifted():
                return convert(*args, **kwargs)
        except Exception as error:
            # torch would bury a refusal under its advice on reporting a bug.
            if (refusal := _refusal_behind(error)) is not None:
                raise refusal from None
            raise

    patch(convert_frame.CatchErrorsWrapper, __call__=convert_lifted)


def _refusal_behind(error: BaseException | None) -> DryRunError | None:
    while error is not None and not isinstance(error, DryRunError):
        error = getattr(error, "inner_exception", None) or error.__context__
    return error


def _guard_modes(root: Any, modes: list[Any], *explanation: Any) -> None:
    expected = [type(mode) for mode in modes]

    def same_modes(_: Any) -> bool:
        current = programs_own(torch.overrides._get_current_function_mode_stack())
        return [type(mode) for mode in current] == expected

    root.add_lambda_guard(same_modes, *explanation)


def _guard_sides() -> None:
    """Dynamo's own guard is in C++, which takes every tensor for a host one."""
    stock = guards.GuardBuilder.TENSOR_MATCH

    def TENSOR_MATCH(self: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, guard, *args, **kwargs)
        manager = self.get_guard_manager(guard)
        cuda = memory.is_cuda(self.get(guard))
        manager.add_lambda_guard(
            lambda tensor: isinstance(tensor, torch.Tensor) and memory.is_cuda(tensor) == cuda,
            [f"{guard.name}.is_cuda == {cuda}"],
            guard.user_stack,
        )

    vars(TENSOR_MATCH).update(vars(stock))
    patch(guards.GuardBuilder, TENSOR_MATCH=TENSOR_MATCH)
