"""Fetching by range and the prefetch command, against a hub on loopback and without vLLM."""

import importlib
import json
import logging
import os
import subprocess
import sys
import traceback
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import constants, hf_api, utils
from safetensors.torch import save_file

from afd_runtime.config import ConfigError
from afd_runtime.fetch import choice, header, progress, retries
from afd_runtime.fetch.prefetch import main as prefetch
from afd_runtime.fetch.repository import Repository
from afd_runtime.fetch.retries import FetchError
from afd_runtime.fetch.weights import RemoteWeights, across_experts, across_layers
from afd_runtime.log import logger
from support.hub import Hub, enter_pod
from support.polling import eventually

NAME = "team/moe"
STACK = "layers.0.experts"
EXPERT_BYTES = 32 * 16 * 4


@pytest.fixture
def hub(own, tmp_path, monkeypatch, caplog):
    hub = own(Hub())
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(choice, "POD_HOME", choice.POD_HOME)
    monkeypatch.setattr(hf_api.api, "endpoint", hf_api.api.endpoint)
    # Once vLLM is imported, its logger passes nothing on to pytest's.
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    with patch.dict(os.environ):
        enter_pod(hub.environment("pod", tmp_path / "home"))
        yield hub
    importlib.reload(constants)
    utils.close_session()


@pytest.fixture
def published(hub, tmp_path):
    def publish(tensors, name=NAME):
        (folder := tmp_path / name).mkdir(parents=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
        hub.publish(name, folder)
        return folder

    return publish


@pytest.fixture
def opened(hub, own, tmp_path):
    """As a new process would open the checkpoint. The count of bytes starts after the headers."""

    def open_weights(likeness=lambda _: None):
        repository = Repository.at(NAME, None)
        weights = RemoteWeights(repository, repository.weight_files("auto"), tmp_path / "ranges")
        hub.weight_bytes.clear()
        return dict(own(weights).tensors(likeness))

    return open_weights


def stack(seed=0):
    return torch.randn(8, 32, 16, generator=torch.Generator().manual_seed(seed))


def zeroed_through_a_view(tensor):
    tensor[1].zero_()
    return tensor[:2]


# What vLLM's loaders do to a stack of experts, and how many experts that has to fetch.
USES = {
    "slice": (lambda t: t[2:5], 3),
    "unbind": (lambda t: t.chunk(2, dim=1)[1].unbind()[7], 1),
    "index": (lambda t: t.transpose(-1, -2).chunk(2, dim=-2)[0][torch.tensor([1, -2])], 2),
    "reshape": (lambda t: t.reshape(16, -1).contiguous().to("cpu").narrow(0, 2, 2), 1),
    "copying reshape": (lambda t: t[:2].permute(0, 2, 1).reshape(-1), 2),
    "bytes": (lambda t: t.view(torch.uint8)[3].data.detach(), 1),
    "cast": (lambda t: t[3].to(torch.bfloat16), 1),
    "cat": (lambda t: torch.cat([t[0], t[6] * 2]), 2),
    "numbers": (lambda t: torch.tensor([t[0, 1, 2].item(), *t[5, 0].tolist()]), 2),
    "numpy": (lambda t: torch.from_numpy(t[4].numpy()), 1),
    "nothing": (lambda t: t[3:3], 0),
    "meta": (lambda t: torch.tensor(torch.empty(t.shape, device="meta").copy_(t).numel()), 0),
    "in place": (zeroed_through_a_view, 8),
}


@pytest.mark.parametrize("inference", [False, True])
def test_a_loader_gets_the_right_values_and_fetches_only_what_it_reads(
    hub, published, opened, inference
):
    published({use: stack() for use in USES})
    with torch.inference_mode(inference):
        tensors = opened()
        for use, (pick, experts) in USES.items():
            hub.weight_bytes.clear()
            expected = pick(stack())
            assert torch.equal(torch.empty_like(expected).copy_(pick(tensors[use])), expected), use
            assert hub.weight_bytes["pod"] == experts * EXPERT_BYTES, use
    assert torch.equal(opened()["in place"], stack()), "a loader's change reached the shared file"


def test_each_type_and_odd_shape_arrives_as_it_was_saved(published, opened):
    saved = {str(t): stack()[0, :3, :3].abs().to(t).clone() for t in header._DTYPES.values()}
    saved |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4, 2)}
    published(saved)
    for name, tensor in opened().items():
        assert (tensor.dtype, tensor.tolist()) == (saved[name].dtype, saved[name].tolist())


def test_what_goes_around_the_dispatcher_fails_and_reads_no_zeros(published, opened):
    published({STACK: stack()})
    tensor = opened()[STACK]
    for use in (tensor.data_ptr, lambda: tensor.unsqueeze_(0)):
        with pytest.raises(FetchError, match="set AFD_FETCH=files"):
            use()


def test_a_rank_fetches_only_its_rows_of_a_large_tensor(hub, published, opened, monkeypatch):
    monkeypatch.setattr(header, "PIECE_BYTES", 5000)
    published({"head": (whole := stack().flatten(0, 1))})
    assert torch.equal(opened()["head"][192:], whole[192:])
    assert hub.weight_bytes["pod"] == whole.nbytes // 4


@pytest.mark.parametrize(
    ("likeness", "expected"),
    [
        (
            across_layers(lambda name: ".2." not in name, 4),
            ["0.experts.0", "1.experts.0", "3.experts.0"],
        ),
        (across_experts, ["0.experts.0", "0.experts.1"]),
    ],
    ids=["model", "draft"],
)
def test_what_is_alike_is_read_ahead_and_nothing_else(hub, published, opened, likeness, expected):
    published({f"layers.{i}.experts.{e}.w": stack(i + e) for i in range(5) for e in range(2)})
    tensors = opened(likeness)
    tensors["layers.0.experts.0.w"][3].clone()
    eventually(lambda: hub.weight_bytes["pod"] >= len(expected) * EXPERT_BYTES)
    for name in expected:
        tensors[f"layers.{name}.w"][3].clone()
    assert hub.weight_bytes["pod"] == len(expected) * EXPERT_BYTES


@pytest.mark.slow
def test_faults_are_retried_and_logged_and_a_cut_resumes(
    hub, published, opened, caplog, monkeypatch
):
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    published({STACK: stack()})
    for kind in ("revision", "tree", "resolve"):
        hub.faults["pod", kind] = [429, 503]
    tensor = opened()[STACK]
    hub.faults["pod", "cdn"] = [429, "cut", 403, "cut"]
    assert torch.equal(tensor[2], stack()[2])
    assert hub.weight_bytes["pod"] == EXPERT_BYTES and not any(hub.faults.values())
    for words in ("answered 429", "peer closed", "may have expired", "Still fetching team/moe"):
        assert words in caplog.text
    assert "signed=" not in caplog.text and not hub.tokens_at_cdn
    assert hub.requests["pod", "resolve"] == 4, "twice refused, once answered, and once renewed"

    hub.faults["pod", "cdn"] = [500] * retries.MOST_TRIES
    with pytest.raises(FetchError, match="safetensors in 12 tries: the hub answered 500"):
        tensor[3].clone()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["revision", "tree"])
def test_a_hub_that_never_answers_is_asked_again(hub, published, monkeypatch, kind):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.5)
    published({STACK: stack()})
    hub.faults["pod", kind] = ["silence"]
    assert "model.safetensors" in Repository.at(NAME, None).sizes
    eventually(lambda: hub.hang_ups == 1, 5)


def test_a_traceback_does_not_show_the_signed_address(hub, published, opened, monkeypatch):
    monkeypatch.setattr(retries, "MOST_TRIES", 1)
    published({STACK: stack()})
    tensor = opened()[STACK]
    hub.faults["pod", "cdn"] = [500]
    with pytest.raises(FetchError, match="the hub answered 500") as raised:
        tensor[0].clone()
    assert hub.cdn not in "".join(traceback.format_exception(raised.value))


def test_a_restart_fetches_again_only_what_was_lost(hub, published, opened, tmp_path):
    published({STACK: stack()})
    opened()[STACK].clone()
    assert torch.equal(opened()[STACK], stack()) and not hub.weight_bytes["pod"]
    (data,) = tmp_path.glob("ranges/*/*/data")
    os.truncate(data, data.stat().st_size - 100)
    assert torch.equal(opened()[STACK], stack()) and hub.weight_bytes["pod"] == EXPERT_BYTES


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"<html>" + data])
def test_a_damaged_file_on_the_hub_is_refused_by_name(published, opened, damage):
    file = published({STACK: stack()}) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(FetchError, match=r"model\.safetensors is not a sound safetensors file"):
        opened()


def test_only_a_cache_that_ends_with_the_pod_gets_ranges(hub, tmp_path, monkeypatch):
    def by_range(model=NAME, download_dir=None, variable=""):
        monkeypatch.setenv("AFD_FETCH", variable)
        return choice.folder_for_ranges(model, download_dir) is not None

    elsewhere = str(tmp_path / "volume")
    assert by_range() and by_range(download_dir=elsewhere, variable="ranges")
    assert not (by_range(download_dir=elsewhere) or by_range(variable="files"))
    assert not by_range(str(tmp_path))
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert not by_range()
    with patch("os.path.ismount", lambda path: path == tmp_path / "home/.cache"):
        assert not by_range()
    with pytest.raises(ConfigError, match="AFD_FETCH is 'yes'; use auto, ranges or files"):
        by_range(variable="yes")
    snapshot = tmp_path / "home/.cache/huggingface/hub/models--team--moe/snapshots/a"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").touch()
    assert not by_range()


def test_prefetch_takes_the_files_that_vllm_loads(hub, published, tmp_path, capsys):
    folder = published({STACK: stack()})
    for name in ("a.safetensors", "pytorch_model.bin", "original/a.safetensors", "modeling.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("some bytes")
    index = {"weight_map": {STACK: "model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert prefetch([NAME]) == 1
    assert prefetch([NAME]) == 0
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert prefetch([NAME]) == 0
    cached = {each.name for each in tmp_path.glob("home/.cache/*/hub/models--*/snapshots/*/*")}
    assert cached == {
        "config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "modeling.py",
    }

    for arguments, words in [
        ([NAME, "--revision=v9"], "revision v9 of team/moe: the hub answered 404"),
        ([NAME, "--load-format=pt"], "has no weights that --load-format pt can load"),
        (["a b"], "cannot fetch revision main of a b"),
    ]:
        assert prefetch(arguments) == 1
        assert words in capsys.readouterr().err
    os.environ["HF_TOKEN"] = "wrong"
    assert prefetch([NAME]) == 1
    assert "give a gated or private model a token" in capsys.readouterr().err


def test_offline_prefetch_refuses_a_download_that_was_cut_short(hub, published, capsys):
    folder = published({STACK: stack()})
    (folder / "rest.safetensors").write_text("some bytes")
    index = {"weight_map": {STACK: "model.safetensors", "head": "rest.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    repository = Repository.at(NAME, None)
    for file in ("config.json", "model.safetensors.index.json", "model.safetensors"):
        repository.download(file)
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert prefetch([NAME]) == 1
    assert "the cache lacks rest.safetensors of team/moe" in capsys.readouterr().err


@pytest.mark.slow
def test_the_prefetch_command_needs_neither_torch_nor_vllm():
    code = "import sys, afd_runtime.fetch.prefetch; assert not {'torch', 'vllm'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
