"""Select, run and format the measurements of benchmark.py."""

from dataclasses import dataclass

import click
import torch

from ppl_meta.acceleration.devices import resolve_device
from ppl_meta.studies.hardware import describe_hardware
from timing import evaluation, launches, training
from timing.workloads import E3BM, PAPER, RESNET12_RECIPE, UNTUNED, Workload


@dataclass(frozen=True)
class Benchmark:
    """The options of benchmark.py, which its --help describes."""

    quick: bool
    wide: bool
    workload_numbers: tuple[int, ...]
    variants: bool
    count_launches: bool
    compile_baseline: bool | None
    device: str
    mode: str
    repeats: int | None

    def run(self) -> list[dict]:
        """Return a result for each selected workload, as JSON data."""
        device = resolve_device(self.device)
        repeats = self.repeats or (20 if device.type == "cuda" else 3)
        results = [
            self._benchmark_training(workload, device, repeats) for workload in self._select_workloads()
        ]
        if not (self.workload_numbers or self.count_launches):
            results += self._benchmark_evaluation(device, repeats)
        return [
            result | {"device": "meta" if self.count_launches else describe_hardware(device)}
            for result in results
        ]

    def _select_workloads(self) -> list[Workload]:
        available = UNTUNED if self.wide else [*PAPER, E3BM, RESNET12_RECIPE]
        if max(self.workload_numbers, default=0) > len(available):
            raise click.BadParameter(f"the maximum is {len(available)}", param_hint="--workload")
        is_cheap = self.wide or self.count_launches or resolve_device(self.device).type == "cuda"
        workloads = [available[number - 1] for number in self.workload_numbers] or (
            available if is_cheap else PAPER  # one ResNet-12 update takes up to a minute on a CPU
        )
        return [
            workload.limit_size(tasks=2, queries=2, steps=2) if self.quick else workload
            for workload in workloads
        ]

    def _benchmark_training(self, workload: Workload, device: torch.device, repeats: int) -> dict:
        click.echo(workload, err=True)
        result = {"workload": str(workload)}
        if self.count_launches:
            return result | launches.counted(workload, fused=self.mode != "traced")
        if workload.method != "abpml":  # the baselines implement only ABPML
            return result | training.time_step(training.create_step(workload, device, self.mode), repeats)
        compile_baseline = self.compile_baseline
        if compile_baseline is None:
            compile_baseline = device.type == "cuda" and not self.quick
        result |= training.benchmark_step(workload, device, self.mode, repeats, compile_baseline)
        if self.variants:
            result["variants_ms"] = training.time_variants(workload, device, self.mode, repeats)
        return result

    def _benchmark_evaluation(self, device: torch.device, repeats: int) -> list[dict]:
        click.echo("Evaluation", err=True)
        is_cuda = device.type == "cuda"
        if self.wide:
            adaptation_result = evaluation.with_unequal_shots(device, repeats)
        else:
            episodes = 600 if is_cuda and not self.quick else 4
            adaptation_result = evaluation.benchmark_inner_steps(
                device, self.mode, episodes, 3 if is_cuda else 1
            )
        return [adaptation_result, evaluation.on_cached_features(device, 6000 if self.wide else 600, 3)]


def format_result(result: dict) -> str:
    """Format one `result` of `Benchmark.run` as lines of text."""
    if "launches" in result:
        counts = ", ".join(f"{result[kind]:,} {kind}" for kind in launches.LAUNCH_KINDS)
        lines = [f"{result['launches']:,} launches ({counts}), {result['gigabytes']} GB read and written"]
    else:
        step_ms = result["ours_ms"]
        baselines = (
            f"{name} {ms:,.1f} ms ({ms / step_ms:.1f}×)" for name, ms in result.get("peers", {}).items()
        )
        lines = [
            ", ".join([f"ppl-meta {step_ms:,.1f} ms", *baselines]),
            *(f"{name} fails: {reason}" for name, reason in result.get("failed", {}).items()),
            *(
                f"ppl-meta with {name} {ms:.1f} ms ({ms / step_ms:.2f}× the paper's step)"
                for name, ms in result.get("variants_ms", {}).items()
            ),
        ]
    return "\n  ".join([result["workload"], *lines])
