"""Compile graphs, either in this process or in background processes while training continues."""

import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

import ppl_meta
from ppl_meta.acceleration import inductor
from ppl_meta.acceleration.graph import SerializedGraph
from ppl_meta.acceleration.inductor import CompileError
from ppl_meta.utils.resources import get_cpu_count, get_free_memory

# A worker generates code on one core, and only then builds its Triton kernels on several.
_CORES_PER_WORKER, _MAX_WORKER_COUNT, _MAX_THREADS_PER_WORKER = 2, 6, 8
_HOST_BYTES_PER_WORKER = 4 * 2**30
_GPU_BYTES_PER_WORKER = 6 * 2**30  # for a worker's CUDA context and autotuning run
_worker_slots = threading.Semaphore(_MAX_WORKER_COUNT)  # shared by the concurrent runs of a process
# Concurrent runs submit the same graphs. Only one of them starts a worker process for each.
_artifact_locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


class Compiler:
    """Compiles synchronously. A graph that fails is retried with `inductor.FALLBACK_OPTIONS`."""

    is_blocking = True

    def submit_graph(self, graph: SerializedGraph) -> Future[Path]:
        """Return a future for the path of the compiled `graph`, which raises `CompileError` on failure."""
        future: Future[Path] = Future()
        artifact = inductor.get_artifact_path(graph)
        try:
            inductor.build_artifact(
                graph, artifact, [inductor.get_inductor_options(), inductor.FALLBACK_OPTIONS]
            )
            future.set_result(artifact)
        except CompileError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        """Cancel any unfinished compilation."""


class BackgroundCompiler(Compiler):
    """Runs each compilation attempt in a subprocess, so that a compiler crash cannot end training."""

    is_blocking = False

    def __init__(self, device: torch.device) -> None:
        local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        core_count = max(1, get_cpu_count() // local_process_count)
        host_limit = get_free_memory(torch.device("cpu")) // local_process_count // _HOST_BYTES_PER_WORKER
        worker_count = min(core_count // _CORES_PER_WORKER, _MAX_WORKER_COUNT, host_limit)
        if device.type == "cuda":
            worker_count = min(worker_count, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_WORKER)
        self._pool = ThreadPoolExecutor(max(1, worker_count))
        self._environment = os.environ | {
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, min(core_count - 1, _MAX_THREADS_PER_WORKER))),
            "PYTHONPATH": os.pathsep.join([str(Path(ppl_meta.__file__).parents[1]), *filter(None, sys.path)]),
        }
        self._worker_processes: list[subprocess.Popen[str]] = []
        self._lock, self._is_closed = threading.Lock(), False

    def submit_graph(self, graph: SerializedGraph) -> Future[Path]:
        return self._pool.submit(
            self._build_artifact, graph, torch.get_num_threads(), inductor.get_artifact_path(graph)
        )

    def _build_artifact(self, graph: SerializedGraph, thread_count: int, artifact: Path) -> Path:
        error_message = ""
        with _artifact_locks[artifact]:
            for options in (inductor.get_inductor_options(), inductor.FALLBACK_OPTIONS):
                if not artifact.exists():
                    job = json.dumps([graph, str(artifact), options, thread_count])
                    with _worker_slots:
                        error_message = self._run_worker_process(job)
        if not artifact.exists():
            raise CompileError(error_message)
        return artifact

    def _run_worker_process(self, job: str) -> str:
        """Compile the JSON-encoded `job` in a subprocess, and return the message to report if it failed."""
        with self._lock:
            if self._is_closed:
                raise CompileError("the compiler was closed before compilation started")
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", inductor.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=self._environment,
                text=True,
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the training loop
            )
            self._worker_processes.append(worker)
        last_line = worker.communicate(job)[1].strip().rpartition("\n")[2]
        return last_line if worker.returncode == 1 else f"the compiler exited with status {worker.returncode}"

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._worker_processes:
                worker.kill()
        self._pool.shutdown(wait=False, cancel_futures=True)
