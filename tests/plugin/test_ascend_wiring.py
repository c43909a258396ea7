"""The Ascend platform on real vLLM, with fakes that have only vllm-ascend 0.30.0rc1's habits.

They show that we call it as its source asks. They say nothing of what an NPU computes.
"""

import contextlib
import copy
import pickle
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

from afd_runtime import platforms
from afd_runtime.config import AFDConfig, ConfigError
from afd_runtime.platforms.ascend import Ascend, refusals
from afd_runtime.platforms.ascend.shared_experts import WHOLE

pytestmark = pytest.mark.model

FFN = {"role": "ffn"}
ASYNC = {
    "role": "attention",
    "host": "ffn",
    "compute_gate_on_attention": True,
    "async_dispatch": True,
}


@pytest.fixture
def fake(monkeypatch):
    """Installs a module, and any parents that are missing."""

    def install(name, **members):
        if name not in sys.modules:
            module = ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            parent, _, child = name.rpartition(".")
            if parent:
                install(parent, **{child: module})
        vars(sys.modules[name]).update(members)
        return sys.modules[name]

    return install


def new_settings_module(fake):
    """As a new process finds it: strict about keys, and remembering what it derived."""

    class AscendConfig:
        def __init__(
            self,
            *,
            enable_shared_expert_dp=False,
            multistream_overlap_shared_expert=False,
            enable_fused_mc2=0,
            ascend_compilation_config=None,
        ):
            self.enable_shared_expert_dp = enable_shared_expert_dp

    seen = {}

    def init_ascend_config(vllm_config):
        if id(vllm_config) not in seen:
            settings = dict(vllm_config.additional_config)
            if not settings.pop("enable_flashcomm1", False):
                vllm_config.parallel_config.use_sequence_parallel_moe = False
            seen[id(vllm_config)] = AscendConfig(**settings)
            vllm_config.additional_config.get("ascend_compilation_config", {})["derived"] = True
        return seen[id(vllm_config)]

    members = {"AscendConfig": AscendConfig, "init_ascend_config": init_ascend_config}
    return fake("vllm_ascend.ascend_config", **members)


def arguments(settings, **engine):
    defaults = {
        "compilation_config": compilation(),
        "optimization_level": 2,
        "enforce_eager": False,
        "enable_expert_parallel": False,
    }
    args = SimpleNamespace(additional_config=settings, **defaults | engine)
    Ascend().adjust_arguments(args, AFDConfig.find(settings))
    return args


def compilation(**fields):
    from vllm.config import CompilationConfig

    return CompilationConfig(**fields)


def derive(ascend, settings):
    model = SimpleNamespace(
        hf_config=SimpleNamespace(model_type="deepseek_v3"), quantization=None, get_num_experts=int
    )
    parallel = SimpleNamespace(
        worker_cls=refusals.WORKER,
        data_parallel_size=2,
        tensor_parallel_size=2,
        pipeline_parallel_size=1,
        enable_expert_parallel=True,
        use_sequence_parallel_moe=True,
    )
    config = SimpleNamespace(
        additional_config=arguments(settings).additional_config,
        model_config=model,
        parallel_config=parallel,
        use_v2_model_runner=False,
    )
    ascend.init_ascend_config(config)
    Ascend().adjust_config(config, AFDConfig.find(settings))
    return config


def test_an_npu_gets_the_ascend_platform(monkeypatch):
    from vllm.platforms import current_platform

    monkeypatch.setattr(current_platform, "device_type", "npu")
    assert isinstance(platforms.current(), Ascend)


@pytest.mark.parametrize("flashcomm", [False, True])
def test_forked_and_spawned_workers_follow_the_derived_sequence_parallelism(fake, flashcomm):
    given = {
        "afd": ASYNC,
        "enable_flashcomm1": flashcomm,
        "enable_shared_expert_dp": False,
        "ascend_compilation_config": {},
    }
    before = copy.deepcopy(given)
    ascend = new_settings_module(fake)
    config = derive(ascend, given)
    assert ascend.init_ascend_config(config).enable_shared_expert_dp is flashcomm

    config.additional_config["afd_pod_ranks"] = 4
    sent = pickle.dumps(config)
    spawned = new_settings_module(fake)
    received = pickle.loads(sent)
    assert spawned.init_ascend_config(received).enable_shared_expert_dp is flashcomm
    assert AFDConfig.find(received.additional_config) == AFDConfig.find(given)
    assert given == before


@pytest.mark.parametrize("own", [{}, {WHOLE: False}, {WHOLE: True}])
def test_the_users_setting_stands_where_shared_experts_need_not_be_whole(fake, own):
    given = {"afd": ASYNC, "enable_flashcomm1": False, **own}
    assert derive(new_settings_module(fake), given).additional_config == given


def test_a_misspelt_ascend_key_is_still_refused(fake):
    with pytest.raises(TypeError, match="enable_shared_experts_dp"):
        derive(new_settings_module(fake), {"afd": ASYNC, "enable_shared_experts_dp": True})


def test_refusals_come_before_any_worker(fake):
    ascend = new_settings_module(fake)
    with pytest.raises(ConfigError, match="mix_placement"):
        derive(ascend, {"afd": ASYNC, "mix_placement": True})
    config = derive(ascend, {"afd": ASYNC})
    config.use_v2_model_runner = True
    with pytest.raises(ConfigError, match="V2_MODEL_RUNNER"):
        Ascend().adjust_config(config, AFDConfig.from_mapping(ASYNC))


def test_sequence_parallelism_asks_for_flashcomm_unless_the_user_has_spoken(fake, monkeypatch):
    def flashcomm(asked, **settings):
        args = arguments({"afd": ASYNC, **settings}, enable_expert_parallel=asked)
        return args.additional_config.get("enable_flashcomm1")

    new_settings_module(fake)
    assert flashcomm(True) is True
    assert flashcomm(False) is None
    assert flashcomm(True, enable_flashcomm1=False) is False
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "0")
    assert flashcomm(True) is None


def test_only_a_shard_turns_off_overlapped_communication(fake):
    new_settings_module(fake)
    overlap = {"multistream_overlap_shared_expert": True, "enable_fused_mc2": 1}
    for afd, values in ((ASYNC, [True, 1]), (FFN, [False, 0])):
        settings = arguments({"afd": afd, **overlap}).additional_config
        assert [settings[key] for key in overlap] == values


@pytest.mark.parametrize(
    ("asked", "engine", "mode"),
    [
        ({}, {}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, {}, "PIECEWISE"),
        ({"cudagraph_mode": "FULL", "splitting_ops": []}, {}, "NONE"),
        ({"cudagraph_mode": "FULL", "mode": 0}, {}, "NONE"),
        ({"cudagraph_mode": "NONE"}, {}, "NONE"),
        ({}, {"enforce_eager": True}, "NONE"),
        ({}, {"optimization_level": 0}, "NONE"),
    ],
)
def test_ascend_is_never_asked_for_a_graph_that_holds_a_call(fake, asked, engine, mode):
    new_settings_module(fake)
    given = compilation(**asked)
    args = arguments({"afd": ASYNC}, compilation_config=given, **engine)
    assert args.compilation_config.cudagraph_mode.name == mode
    assert given.cudagraph_mode == compilation(**asked).cudagraph_mode


def test_models_get_ascends_moe_whichever_was_imported_first(fake):
    stock, ascends, own = object(), object(), object()
    layers = fake("their_layers", FusedMoEFactory=stock)

    def adapt_patch(is_global_patch):
        patch = "vllm_ascend.patch.platform.patch_fused_moe"
        fake(patch, _original_FusedMoE=stock, _ascend_FusedMoE=ascends)
        layers.FusedMoEFactory = ascends

    fake("vllm_ascend.utils", adapt_patch=adapt_patch)
    early = fake("early_model", FusedMoEFactory=layers.FusedMoEFactory)
    unrelated = fake("unrelated_model", FusedMoEFactory=own)
    Ascend().prepare_process()
    assert early.FusedMoEFactory is layers.FusedMoEFactory is ascends
    assert unrelated.FusedMoEFactory is own


def test_a_shard_starts_ascends_worker_on_its_own_device_without_a_runner(fake, monkeypatch):
    from vllm.v1.worker import workspace

    started = []

    class NPUWorker:
        def __init__(self, vllm_config, local_rank, rank, distributed_init_method):
            started.append((local_rank, rank, Path(distributed_init_method.removeprefix("file:"))))

        def _init_device(self):
            return "the device"

    fake("vllm_ascend.worker.worker", NPUWorker=NPUWorker)
    monkeypatch.setattr(workspace, "init_workspace_manager", started.append)
    platform = Ascend()
    with monkeypatch.context() as npu:
        npu.setattr(torch, "npu", SimpleNamespace(device_count=lambda: 2), raising=False)
        npu.setattr(torch, "device", lambda kind, index: SimpleNamespace(index=index))
        assert platform.start_shard(None, 3) == "the device"
    (local_rank, rank, store), with_workspace = started
    assert (local_rank, rank, with_workspace) == (1, 0, "the device")
    assert store.is_file()


def test_experts_built_on_the_meta_device_get_a_real_map_and_no_all_to_all(fake):
    class AscendRoutedExperts:
        def init_eplb(self, n_shared_experts):
            self.expert_map = torch.arange(4)

    names = ("AlltoAllCommImpl", "MC2CommImpl", "FusedMC2CommImpl", "AllGatherCommImpl")
    methods = fake("vllm_ascend.ops.fused_moe.moe_comm_method", **dict.fromkeys(names, str))
    fake("vllm_ascend.ops.fused_moe.routed_experts", AscendRoutedExperts=AscendRoutedExperts)
    experts = AscendRoutedExperts()
    with torch.device("meta"), Ascend().building(torch.device("cpu")):
        experts.init_eplb(0)
        built = [name for name in names if getattr(methods, name)("layer")]
    assert experts.expert_map.tolist() == [0, 1, 2, 3]
    assert built == ["AllGatherCommImpl"]


def test_attention_routes_by_the_float32_weight_that_ascend_makes_after_loading():
    gate = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    runner = SimpleNamespace(gate=gate)
    Ascend().adapt_experts(runner, AFDConfig.from_mapping(ASYNC))
    hidden = torch.tensor([[256, 1]], dtype=torch.bfloat16)
    assert torch.equal(runner.gate(hidden), gate(hidden))
    gate.weight_fp32 = torch.ones(1, 2)
    assert runner.gate(hidden)[0].item() == 257  # bfloat16 has no such number.


@pytest.mark.parametrize("holds_shared", [False, True])
def test_a_shard_computes_its_own_experts_and_no_others(fake, holds_shared):
    context = SimpleNamespace(moe_comm_method=None)

    @contextlib.contextmanager
    def set_ascend_forward_context(attn_metadata, vllm_config, num_tokens):
        context.num_tokens = num_tokens
        yield

    fake(
        "vllm_ascend.ascend_forward_context",
        _EXTRA_CTX=context,
        MoECommType=SimpleNamespace(ALLGATHER="all-gather"),
        set_ascend_forward_context=set_ascend_forward_context,
    )
    fake("vllm_ascend.ops.fused_moe.moe_comm_method", get_moe_comm_method=lambda kind, moe: kind)
    world_of_one = SimpleNamespace(rank_in_group=0)
    dispatch = fake("vllm_ascend.ops.fused_moe.token_dispatcher", get_ep_group=lambda: world_of_one)

    def two_experts(hidden, weights, ids):
        assert (context.moe_comm_method, context.num_tokens) == ("all-gather", len(hidden))
        mine = ids // 2 == dispatch.get_ep_group().rank_in_group
        return SimpleNamespace(routed_out=hidden * weights * mine)

    moe, original = SimpleNamespace(ep_rank=1, ep_size=2), nn.Identity()
    runner = SimpleNamespace(
        gate=None,
        _gate="a router on the meta device",
        moe_config=moe,
        routed_experts=SimpleNamespace(moe_config=moe, forward_modular=two_experts),
        shared_experts=SimpleNamespace(_layer=original if holds_shared else torch.zeros_like),
        ascend_shared_experts=SimpleNamespace(layer=original, forward=lambda p, _: p.hidden_states),
    )
    Ascend().adapt_experts(runner, AFDConfig.from_mapping(FFN))

    ones = torch.ones(4)
    with Ascend().forward_context(None, 4):
        routed = runner.routed_experts.forward_modular(ones, ones * 3, torch.arange(4))
    shared = runner.ascend_shared_experts.forward(SimpleNamespace(hidden_states=ones), None)
    assert routed.tolist() == [0, 0, 3, 3]
    assert shared.tolist() == [holds_shared] * 4
    assert runner._gate is None
