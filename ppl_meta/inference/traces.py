"""Run a program's guide and model for a batch of tasks, and score them."""

from typing import Any

from pyro import poutine
from torch import Tensor

from ppl_meta.inference.autoguide import GuideMode, create_autoguide_messenger, trace_guide
from ppl_meta.inference.elbo import ElboTerms, compute_elbo_terms
from ppl_meta.inference.messengers import ModelAndGuide, get_model_trace, trace_model
from ppl_meta.inference.sampling import CounterRngMessenger
from ppl_meta.structures.gaussians import Prototypes


def run_guide(
    program: ModelAndGuide,
    data: Any,
    keys: Tensor,
    draws: int,
    sampling: CounterRngMessenger | None = None,
    use: GuideMode = "scoring",
) -> poutine.Trace:
    """Return a trace with samples of every continuous latent. The guide's result is the node "_RETURN".

    Args:
        program: The model and guide.
        data: Their argument.
        keys: The random keys, [task].
        draws: The number of particles.
        sampling: The source of noise, by default independent noise from `keys`.
        use: The mode of the automatic guide.
    """
    sampling = sampling or CounterRngMessenger(keys)
    with trace_guide(
        program, data, sampling, draws, create_autoguide_messenger(program, data, keys, use)
    ) as guide:
        result = program.guide(data)
    guide.add_node("_RETURN", name="_RETURN", type="return", value=resolve_guide_output(result, guide))
    return guide


def resolve_guide_output(result: Any, guide: poutine.Trace) -> Any:
    """Return the guide's `result`, or the site "prototypes" of the trace `guide` if `result` lacks it."""
    site = guide.nodes.get("prototypes")
    if site is None or (result is not None and "proposal" not in site["infer"]):
        return result
    return Prototypes(site["value"], site["infer"].get("proposal", site["fn"]), result and result.unseen)


def run_model(program: ModelAndGuide, data: Any, keys: Tensor, draws: int, guide: poutine.Trace) -> Any:
    """Return the trace of `program.model(data)` for `draws` particles, replayed against the trace `guide`."""
    return get_model_trace(program, data, CounterRngMessenger(keys), draws, poutine.replay(trace=guide))


def sample_guide_output(program: ModelAndGuide, data: Any, keys: Tensor, draws: int) -> Any:
    """Return the result of `program.guide(data)` for `draws` particles under `keys` [task]."""
    return run_guide(program, data, keys, draws, use="predicting").nodes["_RETURN"]["value"]


def estimate_elbo_terms(
    program: ModelAndGuide, data: Any, keys: Tensor, draws: int, analytic: bool
) -> ElboTerms:
    """Run the guide and model of `program` on `data`, and return the ELBO's terms [draws, task].

    With `analytic`, closed-form KL divergences are used where they exist; the others are log-ratios.
    """
    with trace_guide(
        program, data, CounterRngMessenger(keys), draws, create_autoguide_messenger(program, data, keys)
    ) as guide:
        program.guide(data)
    with trace_model(program, data, CounterRngMessenger(keys), draws, poutine.replay(trace=guide)) as model:
        program.model(data)
    return compute_elbo_terms(guide, model, keys, draws, analytic)
