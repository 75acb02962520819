"""Run jobs on the OpenMP thread pool that PyTorch uses.

Separate threads would compete with that pool, which spins for milliseconds after every operation. A kernel
with its own `prange` would take five times as long to compile.
"""

import ctypes
from collections.abc import Callable
from threading import Lock
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

_JOB_CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_THREAD_POOL_LOCK = Lock()  # Numba's fallback thread pool cannot be entered twice


@intrinsic
def _call_function_pointer(_: Any, address: Any, job: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return numba.void(numba.intp, numba.int64), emit


@numba.njit(cache=True, nogil=True, parallel=True)
def _call_in_parallel(address: int, job_count: int) -> None:
    for job in numba.prange(job_count):
        _call_function_pointer(address, job)


def run_jobs(run_job: Callable[[int], None], job_count: int, thread_count: int) -> None:
    """Call `run_job(index)` for `job_count` indices, on up to `thread_count` threads.

    The jobs run concurrently only if `run_job` releases the GIL.
    """
    thread_count, errors = min(job_count, thread_count, numba.config.NUMBA_NUM_THREADS), []
    if thread_count == 1:
        for job in range(job_count):
            run_job(job)
        return

    @_JOB_CALLBACK_TYPE
    def run_job_safely(job: int) -> None:
        try:
            run_job(job)
        except BaseException as error:  # an exception cannot propagate through C
            errors.append(error)

    with _THREAD_POOL_LOCK:
        torch_thread_count, numba_thread_count = torch.get_num_threads(), numba.get_num_threads()
        numba.set_num_threads(thread_count)
        try:
            _call_in_parallel(ctypes.cast(run_job_safely, ctypes.c_void_p).value, job_count)
        finally:
            numba.set_num_threads(numba_thread_count)
            if torch.get_num_threads() != torch_thread_count:  # Numba's first launch resets OpenMP's count
                torch.set_num_threads(torch_thread_count)
    if errors:
        raise errors[0]
