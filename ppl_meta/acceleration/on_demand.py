"""An execution for evaluation, which compiles only if the remaining work amortises the cost."""

import torch

from ppl_meta.acceleration.compiler import BackgroundCompiler
from ppl_meta.acceleration.execution import Region
from ppl_meta.acceleration.traced_execution import TracedExecution

# Recording and loading take about a third of this, and compiled code halves the remaining time.
MIN_SECONDS_FOR_COMPILE = 60


class OnDemandExecution(TracedExecution):
    """Runs eagerly until `report_remaining_time` receives more than `MIN_SECONDS_FOR_COMPILE`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(kernels=device.type != "cpu")
        self.device, self.mode = device, "eager"

    def __call__(self, region: Region, *, order: int = 1) -> Region:
        return super().__call__(region, order=order) if self.compiler else region

    def report_remaining_time(self, seconds: float) -> None:
        if seconds > MIN_SECONDS_FOR_COMPILE and self.compiler is None:
            self.compiler, self.mode = BackgroundCompiler(self.device), "compiled"
