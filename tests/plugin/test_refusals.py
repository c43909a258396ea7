"""What cannot be split correctly stops at start-up, by name."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support import faults
from support.children import ChildError, in_child
from support.engines import Split, placement
from support.starts import configure, configure_as_if_with_triton, configure_each, link_trouble

pytestmark = pytest.mark.model

FEATURES = {
    "LoRA": {"enable_lora": True},
    "pipeline parallelism": {"pipeline_parallel_size": 2},
    "EPLB": {"enable_eplb": True},
    "dual-batch overlap": {"enable_dbo": True},
    "--expert-placement-strategy": {"expert_placement_strategy": "round_robin"},
}
MODELS = {
    "no router to run on attention": ("llama", placement("attention"), None),
    "no experts for ffn_expert_parallel": ("llama", placement(experts=2), None),
    "would route by its own router": ("qwen3_moe", placement("attention"), faults.keep_own_router),
}


@pytest.mark.parametrize("role", ["attention", "ffn"])
def test_an_engine_feature_that_a_split_breaks_is_named(checkpoint, role):
    errors = in_child(configure_each, checkpoint("qwen3_moe"), role, list(FEATURES.values()))
    for name, error in zip(FEATURES, errors, strict=True):
        assert name in error
        assert "cannot be used with a split model" in error


def test_a_connector_for_another_accelerator_is_refused(checkpoint):
    with pytest.raises(ChildError, match="nccl cannot run on cpu; use tcp, gloo"):
        in_child(configure, checkpoint("llama"), {"afd": {"role": "ffn", "connector": "nccl"}})


def test_microbatches_are_refused_where_they_could_overlap_nothing(checkpoint):
    afd = {"role": "attention", "host": "ffn", "connector": "mailbox", "microbatches": 2}
    with pytest.raises(ChildError, match="cannot overlap anything with mailbox on cpu"):
        in_child(configure, checkpoint("llama"), {"afd": afd})


def test_without_the_afd_key_the_plugin_changes_nothing(checkpoint):
    seen = in_child(
        configure_as_if_with_triton, checkpoint("llama"), {"other": 1}, enable_lora=True
    )
    assert seen["worker"] == "vllm.v1.worker.cpu_worker.CPUWorker"
    assert seen["additional_config"] == {"other": 1}


def test_the_users_configuration_is_left_as_it_was(checkpoint):
    model = checkpoint("deepseek_v3")
    given = {"afd": {"role": "attention", "host": "ffn", **placement("attention", routed=True)}}
    seen = in_child(configure, model, given)
    assert seen["given"] == given
    assert (
        seen["model"]["n_shared_experts"]
        == json.loads((model / "config.json").read_text())["n_shared_experts"]
    )


@pytest.mark.parametrize("reason", MODELS)
def test_a_placement_that_the_model_cannot_have_is_refused(checkpoint, reason):
    family, afd, prepare = MODELS[reason]
    with Split(checkpoint(family), afd, prepare) as split, pytest.raises(ChildError, match=reason):
        split.shards[0].result()


def test_a_checkpoint_that_lacks_a_part_is_refused(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["model.layers.2.mlp.gate.e_score_correction_bias"]
    save_file(tensors, model / "model.safetensors")
    with (
        Split(model, placement()) as split,
        pytest.raises(ChildError, match="no tensor for the expert selection tables of layer 2"),
    ):
        split.shards[0].result()


def test_real_roles_with_another_dtype_or_other_weights_do_not_link(checkpoint):
    ours, theirs = checkpoint("olmoe"), checkpoint("olmoe", seed=1)
    with Split(ours, placement()) as split:
        reason = in_child(link_trouble, theirs, split.host, dtype="bfloat16")
    assert "dtype is 'bfloat16' on attention but 'float32' on the FFN" in reason
    assert f"model is '{theirs}' on attention but '{ours}' on the FFN" in reason
    assert "checkpoint is '" in reason
