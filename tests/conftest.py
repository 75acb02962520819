import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torch import nn

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# huggingface_hub reads this on import and passes it to epoll, which raises OverflowError above 2**31 ms.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 2**31 // 1000))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPL_META_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets: PPL_META_TEST_DATA, or shared/data beside the checkout."""
    directory = Path(os.environ.get("PPL_META_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real data; set PPL_META_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def hub():
    """Skips unless the two published models are cached or can be downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        for model in ("timm/resnet18.a1_in1k", "facebook/dinov2-small"):
            hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model hub is unreachable: {type(error).__name__}")


@pytest.fixture
def small_model(monkeypatch):
    """The name of a tiny stub of a pretrained network, and a list of the batch sizes that it has seen."""
    from ppl_meta.models.encoders import pretrained

    batches = []

    def load(name):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network = nn.Sequential(
                nn.Conv2d(3, 8, 4, stride=4),
                nn.BatchNorm2d(8),
                nn.Dropout(),
                nn.Flatten(),
                nn.Linear(128, 48),
            )
        network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
        return pretrained._PretrainedNetwork(
            network, pretrained._create_framing(16, "bicubic"), (0.5,) * 3, (0.25,) * 3
        )

    monkeypatch.setitem(pretrained._LOADERS_BY_SOURCE, "small", load)
    return "small:network", batches


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell ignores Ctrl-C in the jobs that it starts in the background, and some tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
