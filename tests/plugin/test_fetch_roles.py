"""Real roles that load from a hub on loopback, each in the environment of a pod."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import drafts
from support.checkpoints import assert_exact, prompts
from support.children import in_child
from support.draft_checkpoints import write_drafted
from support.engines import Split, generate_unsplit, placement
from support.hub import Hub, enter_pod
from support.starts import identity_in_pod, in_turn

pytestmark = pytest.mark.model

NAME = "team/moe"
_EXPERTS = re.compile(r"\.experts\.(\d+)\.|\.(?:input|output)_linear\.|\.experts\.")


@pytest.fixture
def hub(own):
    return own(Hub())


def pod(hub, tmp_path, name, **more):
    return functools.partial(enter_pod, hub.environment(name, tmp_path / name) | more)


def owned_bytes(folder, experts=None):
    """With async dispatch, a shard owns a run of the seven experts and attention all the rest."""
    total = 0
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if not (match := _EXPERTS.search(name)):
                total += tensor.nbytes * (experts is None)
            elif experts and match[1]:
                total += tensor.nbytes * (int(match[1]) in experts)
            elif experts:
                total += tensor.nbytes // 7 * len(experts)
    return total


def in_several_files(folder):
    """Each file gets every third tensor, so a layer is spread over all of them."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return tensors


@pytest.mark.parametrize(("family", "stacked"), [("qwen3_moe", False), ("granitemoe", True)])
def test_each_pod_fetches_what_it_owns_through_faults_and_is_exact(
    checkpoint, hub, tmp_path, family, stacked
):
    folder = checkpoint(family)
    shapes = [tensor.dim() for tensor in load_file(folder / "model.safetensors").values()]
    assert (3 in shapes) == stacked
    hub.publish(NAME, folder)
    afd = placement("attention", routed=True, experts=2)
    with Split(NAME, afd, pod(hub, tmp_path, "{pid}")) as split:
        first, second = (str(shard.process.pid) for shard in split.shards)
        owned = {first: range(4), second: range(4, 7), "attention": None}
        for client in owned:
            hub.faults[client, "cdn"] = [None, None, 429, None, "cut", None, 403]
        split.prepare = pod(hub, tmp_path, "attention")
        assert_exact(folder, split.answer(prompts()))
    ratios = [hub.weight_bytes[client] / owned_bytes(folder, owned[client]) for client in owned]
    print("fetched / owned:", ratios)
    assert all(1 <= ratio <= 1.2 for ratio in ratios), ratios
    assert not any(hub.faults.values()) and not hub.tokens_at_cdn
    assert not list(tmp_path.glob("*/.cache/huggingface/hub/models--*/snapshots/*/*.safetensors"))


def test_the_ranks_and_roles_of_one_pod_fetch_each_byte_once(checkpoint, hub, tmp_path):
    folder = checkpoint("qwen3_moe")
    hub.publish(NAME, folder)
    with Split(NAME, placement(tensors=2), pod(hub, tmp_path, "both")) as split:
        assert_exact(folder, split.answer(prompts()))
    assert hub.weight_bytes["both"] == (folder / "model.safetensors").stat().st_size


def test_a_draft_adds_only_its_own_layer(hub, tmp_path):
    drafted = write_drafted("mtp", "deepseek_v3", tmp_path / "source")
    folder = shutil.copytree(drafted.model, tmp_path / "model")
    tensors = in_several_files(folder)
    hub.publish(NAME, folder)
    engine = drafts.engine_arguments(drafted)
    expected = in_child(generate_unsplit, folder, prompts(), drafts.count_accepted, **engine)
    with Split(NAME, placement(), pod(hub, tmp_path, "ffn"), **engine) as split:
        split.prepare = functools.partial(
            in_turn, pod(hub, tmp_path, "attention"), drafts.count_accepted
        )
        answers = split.answer(prompts())
    assert [a.accepted for a in answers] == [a.accepted for a in expected]
    assert drafts.acceptance(answers) > 0
    assert_exact(folder, drafts.texts(answers))
    # The draft's layer is the fifth.
    on_ffn = sum(t.nbytes for name, t in tensors.items() if re.search(r"\.[0-3]\.mlp\.", name))
    owned = {"ffn": on_ffn, "attention": sum(t.nbytes for t in tensors.values()) - on_ffn}
    ratios = [hub.weight_bytes[client] / size for client, size in owned.items()]
    print("fetched / owned:", ratios)
    assert all(ratio <= 1.2 for ratio in ratios), ratios


def test_a_volume_gets_whole_files_and_the_commit_is_the_same(checkpoint, hub, tmp_path):
    folder = checkpoint("qwen3_moe")
    hub.publish(NAME, checkpoint("granitemoe"))
    commit = hub.publish(NAME, folder, "v2")
    volume = tmp_path / "volume"
    by_range, whole = (
        in_child(identity_in_pod, prepare, NAME, revision="v2")
        for prepare in (
            pod(hub, tmp_path, "ranges"),
            pod(hub, tmp_path, "files", HF_HUB_CACHE=str(volume)),
        )
    )
    assert by_range == whole and whole[0]["checkpoint"] == commit
    (file,) = volume.glob("models--*/snapshots/*/*.safetensors")
    assert file.read_bytes() == (folder / "model.safetensors").read_bytes()
    assert 0 < hub.weight_bytes["ranges"] < hub.weight_bytes["files"]


@pytest.mark.parametrize("obstacle", ["no ranges", "no safetensors"])
def test_what_cannot_be_fetched_by_range_is_downloaded(checkpoint, hub, tmp_path, obstacle):
    folder = shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "model")
    file = folder / "model.safetensors"
    if obstacle == "no ranges":
        hub.serves_ranges = False
    else:
        torch.save(load_file(file), folder / "pytorch_model.bin")
        file.unlink()
    commit = hub.publish(NAME, folder)
    fingerprint, _ = in_child(identity_in_pod, pod(hub, tmp_path, "ffn"), NAME)
    assert fingerprint["checkpoint"] == commit
    snapshot = tmp_path / "ffn/.cache/huggingface/hub/models--team--moe/snapshots" / commit
    assert {each.suffix for each in snapshot.iterdir()} & {".bin", ".safetensors"}
