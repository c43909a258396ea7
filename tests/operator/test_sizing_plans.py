"""The search, and `afd plan` as users call it."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from afd_operator.api import arguments
from afd_operator.api.resource import AFDDeployment
from afd_operator.cli import main
from afd_operator.sizing import memory
from afd_operator.sizing.families import read_model
from afd_operator.sizing.files import read_object
from afd_operator.sizing.interconnects import interconnect_between, network_between
from afd_operator.sizing.profile import find_device
from afd_operator.sizing.search import LARGEST_BATCH, Scenario, by_ratio, make_plan

DATA = Path(__file__).with_name("data") / "sizing"


@pytest.fixture
def plan(capsys):
    def run(flags="", *more, model="deepseek-v2-lite"):
        words = [
            "plan",
            f"org/{model}",
            "--config",
            DATA / f"{model}.json",
            *flags.split(),
            *more,
        ]
        return main([*map(str, words)]), *capsys.readouterr()

    return run


def scenario(name, card="H100", transport="nixl", **changes):
    device, model = find_device(card), read_model(read_object(DATA / f"{name}.json"))
    interconnects = (interconnect_between(device, device, transport),)
    hardware = device, device, interconnects, network_between(device, device, "rdma")
    return replace(Scenario(model, *hardware, 48, 8192, 16384, 0.08), **changes)


def rows(text):
    """Each row of the table, by heading."""
    lines = text[text.index("\n#") + 1 :].split("\n\n")[0].splitlines()
    headings, *cells = (re.split(r"\s{2,}", line) for line in lines)
    return [dict(zip(headings[::-1], row[::-1], strict=False)) for row in cells]


@pytest.mark.parametrize("name", ["granite", "deepseek-v3", "qwen3-235b"])
def test_every_row_is_ranked_and_has_the_largest_batch_within_the_limits(name):
    given = scenario(name)
    found = make_plan(given)
    speeds = [each.per_device for each in found.splits]
    assert len(speeds) > 5 and speeds == sorted(speeds, reverse=True)
    for each in [*found.splits, found.unsplit]:
        layout = each.layout
        sequence = memory.sequence_bytes(given.model, layout.tensor_ranks, given.context)
        assert 0 < each.devices <= given.devices
        assert each.step.total <= given.seconds_per_token
        assert layout.weight_bytes + each.batch * sequence < 0.92 * 80 * 2**30
        assert (
            each.batch == LARGEST_BATCH
            or (each.batch + 1) * sequence > layout.cache_bytes
            or layout.step(each.batch + 1, given.context).total > given.seconds_per_token
        )
    assert all(each.layout.shard_bytes < 0.92 * 80 * 2**30 for each in found.splits)


def test_the_best_ratio_is_where_attention_can_just_hide_the_call():
    given = scenario("deepseek-v2-lite", devices=64, seconds_per_token=1)
    given = replace(given, interconnects=(replace(given.interconnects[0], gbps=1000),))
    best = make_plan(given).splits[0]
    curve = by_ratio(given, best.layout)
    assert max(curve, key=lambda each: each.per_device) == best
    assert max(curve[0].per_device, curve[-1].per_device) < 0.8 * best.per_device
    assert best.step.ffn + best.step.transfer == pytest.approx(best.step.attention, rel=0.15)


def test_ascend_gets_only_what_its_runtime_takes():
    found = make_plan(scenario("deepseek-v3", "A3", "hccl", seconds_per_token=0.2))
    layouts = [each.layout for each in found.splits]
    assert {(s.microbatches, s.tensor_shards, 256 % s.expert_shards) for s in layouts} == {
        (1, 1, 0)
    }


def test_ipc_keeps_a_set_and_its_servers_on_one_machine():
    found = make_plan(scenario("deepseek-v2-lite", transport="ipc"))
    assert max(each.layout.devices for each in found.splits) == 8


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("granite", "--devices 2"),
        ("deepseek-v2-lite", "--transport nixl-device"),
        ("deepseek-v2-lite", "--transport ipc --row 2 --kv-cache-dtype fp8"),
        ("deepseek-v3", "--devices 40 --card H200 --context 64k --ms-per-token 100"),
        ("deepseek-v3", "--devices 64 --attention-card A3 --ffn-card 910b --ms-per-token 200"),
        ("qwen3-235b", "--devices 32 --attention-card H20 --ffn-card L40S --quantization fp8"),
    ],
)
def test_the_deployment_is_valid_and_is_the_row_in_the_table(plan, model, flags):
    code, out, err = plan(flags, "-o", "-", model=model)
    spec = AFDDeployment.parse(yaml.safe_load(out)).spec
    row = rows(err)["--row 2" in flags]
    server, shards, sets = spec.topology.attention, spec.topology.ffn.ranks, spec.groups("ffn")
    assert (code, spec.model.name) == (0, f"org/{model}")
    assert row["A:F"] == f"{(spec.topology.servers_per_set or 1) * server.ranks}:{shards}"
    assert spec.colocated == (row["interconnect"] == "ipc")
    assert bool(spec.engine.rdma) == (row["interconnect"] == "nixl-device")
    assert int(row["devices"]) == spec.replicas * server.ranks + sets * shards
    assert int(row["microbatches"]) == spec.connector.microbatches
    assert spec.args("attention")[:2] == ["--max-num-seqs", row["batch"]]
    threshold = arguments.value_of(spec.args("attention"), "--dbo-decode-token-threshold") or 32
    assert spec.connector.microbatches == 1 or int(threshold) <= int(row["batch"])
    assert ("fp8" in spec.args("attention")) == ("--kv-cache-dtype" in flags)
    assert (spec.model.quantization == "fp8") == ("--quantization" in flags)
    assert spec.ranks_per_pod("ffn") <= 8
    selectors = [str(role.pod_template) for role in (spec.attention, spec.ffn)]
    assert (len(set(selectors)) == 2) == ("--ffn-card" in flags)


def test_a_dense_model_is_split_by_tensor_only():
    config = read_object(DATA / "qwen3-235b.json") | {"model_type": "llama"}
    config = {key: value for key, value in config.items() if not re.search("moe|expert", key)}
    found = make_plan(scenario("granite", model=read_model(config)))
    assert {(each.layout.expert_shards, each.layout.is_async) for each in found.splits} == {
        (1, False)
    }
    assert found.unsplit.layout.engines == 1


@pytest.mark.parametrize(
    ("more", "most"), [({}, 2), ({"index_topk_freq": 4}, 1), ({"index_topk_pattern": "FS"}, 1)]
)
def test_layers_that_share_an_index_get_no_microbatches(more, most):
    sparse = {"model_type": "glm_moe_dsa", "index_n_heads": 32, "index_head_dim": 128}
    sparse |= {"index_topk": 2048, "q_lora_rank": 1536}
    model = read_model(read_object(DATA / "deepseek-v2-lite.json") | sparse | more)
    found = make_plan(scenario("granite", model=model, devices=8))
    assert max(each.layout.microbatches for each in found.splits) == most


def test_a_model_too_large_for_ipc_is_sent_to_the_network(plan):
    code, _, errors = plan("--transport ipc --devices 64", model="deepseek-v3")
    assert (code, "Leave out --transport" in errors) == (1, True)


def test_a_loss_is_said_plainly_with_what_to_run_instead(plan):
    code, out, _ = plan(model="deepseek-v3")
    assert (code, "AFD loses" in out, "-dp 16 -tp 1" in out) == (0, True, True)
    assert float(rows(out)[0]["vs unsplit"]) < 1


def test_a_win_is_said_too(plan):
    code, out, _ = plan("--context 120k --ms-per-token 100 --link-gbytes 40", model="deepseek-v3")
    assert (code, "AFD wins" in out, "AFD loses" in out) == (0, True, False)
    assert float(rows(out)[0]["vs unsplit"]) > 1


def report(plan, flags, model="qwen3-235b"):
    return json.loads(plan(f"--json --top 1000 {flags}", model=model)[1])


def test_both_names_of_the_interconnects_rate_give_the_same_plan(plan):
    names = ("--interconnect-gbytes", "--link-gbytes")
    new, old = (report(plan, f"--devices 4 {name} 5", "deepseek-v2-lite") for name in names)
    assert new == old
    assert new["network"]["gigabytesPerSecond"] == 5


@pytest.mark.slow
def test_split_and_unsplit_are_compared_on_one_network(plan):
    flags = ("", "--interconnect-gbytes 5", "--network tcp", "--transport nixl")
    rdma, slow, tcp, nixl = (report(plan, each, "deepseek-v3") for each in flags)
    assert rdma["network"] == {"name": "rdma", "assumed": True, "gigabytesPerSecond": 50}
    assert tcp["network"] == nixl["network"] | {"name": "tcp", "assumed": False}
    for speeds in zip(
        *((each["splits"][0], each["unsplit"]) for each in (rdma, slow, tcp)), strict=True
    ):
        travel = [each["stepMs"]["transfer"] / each["batch"] for each in speeds]
        # The slower two are in no order: one has the higher rate, the other the cheaper call.
        assert travel[0] < min(travel[1:])
    assert "rdma (assumed; see --network): 50 GB/s" in plan()[1]


def test_nvlink_is_assumed_within_one_rack_only(plan):
    found = [report(plan, f"--card GB200 --devices {n}", "granite")["network"] for n in (8, 76)]
    rates = [(each["name"], each["gigabytesPerSecond"]) for each in found]
    assert rates == [("nvlink", 900), ("rdma", 50)]


@pytest.mark.slow
def test_unlike_cards_are_ranked_by_cost(plan):
    flags = "--attention-card H20 --ffn-card L40S --devices 24 --price h20=2 --price L40S="
    cheap, dear = (report(plan, flags + price, "deepseek-v2-lite") for price in ("0.1", "20"))
    for found, ffn_price in ((cheap, 0.1), (dear, 20)):
        costs = [row["dollarsPerMillionTokens"] for row in found["splits"]]
        assert (found["rankedBy"], costs) == ("cost", sorted(costs))
        row = found["splits"][0]
        hourly = row["servers"] * row["tensorParallel"] * 2
        hourly += row["expertShards"] * row["tensorShards"] * ffn_price
        tokens = row["servers"] * row["batch"] * 3.6e6 / row["msPerToken"]
        assert costs[0] == pytest.approx(1e6 * hourly / tokens)
        unsplit = found["unsplit"]["dollarsPerMillionTokens"]
        assert row["versusUnsplit"] == pytest.approx(unsplit / costs[0])
    assert (cheap["unsplit"]["card"], dear["unsplit"]["card"]) == ("L40S", "H20")


def test_the_json_report_has_the_tables_figures(plan):
    table, found = rows(plan("--top 2")[1]), json.loads(plan("--top 2 --json")[1])
    speeds = [each["tokensPerSecondPerDevice"] for each in (*found["splits"], found["unsplit"])]
    assert [f"{speed:,.0f}" for speed in speeds] == [row["tok/s/device"] for row in table]
    code, out, _ = plan("--json --devices 2", model="deepseek-v3")
    assert (code, json.loads(out)["winner"]) == (1, None)


def test_a_draft_takes_memory_and_time_and_gains_only_what_is_accepted(plan):
    flags = "--devices 4 --context 128k --draft mtp --draft-tokens 2 --draft-acceptance"
    never, often = (report(plan, f"{flags} {share}", "hybrid") for share in ("0", "0.8"))
    plain = report(plan, "--devices 4 --context 128k", "hybrid")
    speeds = [each["unsplit"]["tokensPerSecondPerDevice"] for each in (never, plain, often)]
    assert speeds == sorted(speeds) and speeds[2] == pytest.approx(2.44 * speeds[0])
    for key in ("attentionBytes", "sequenceCacheBytes"):
        assert often["model"][key] > plain["model"][key]
    assert {row["microbatches"] for row in often["splits"]} == {1}


def test_a_draft_model_is_sized_from_its_own_config_and_passed_to_vllm(plan, tmp_path):
    shutil.copy(DATA / "granite.json", tmp_path / "config.json")
    _, out, err = plan("--json -o - --draft", tmp_path)
    assert json.loads(err)["model"]["draftBytes"] == pytest.approx(2_669_283_096, rel=1e-3)
    args = AFDDeployment.parse(yaml.safe_load(out)).spec.args("attention")
    expected = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 1}
    assert json.loads(arguments.value_of(args, "--speculative-config")) == expected


@pytest.mark.parametrize(("name", "is_pointed_out"), [("org/m-NVFP4", True), ("org/m", False)])
def test_a_quantized_name_with_a_plain_config_is_pointed_out(capsys, name, is_pointed_out):
    assert main(["plan", name, f"--config={DATA}/granite.json", "--devices=2"]) == 0
    assert ("Its name says" in capsys.readouterr().out) == is_pointed_out


def test_each_estimate_says_where_its_timings_come_from(plan):
    sources = [row["from"] for row in rows(plan("--ffn-card A100 --top 1 --price A100=9")[1])]
    assert sources == ["profile/limits", "profile"]


def test_the_chart_peaks_at_the_best_row(plan):
    out = plan("--chart")[1]
    bars = dict(re.findall(r"^ *(\d+:\d+) (#+) ", out, re.MULTILINE))
    assert len(bars) > 3 and bars[rows(out)[0]["A:F"]] == max(bars.values())


def test_a_profile_replaces_the_shipped_one_or_adds_a_card(plan, tmp_path):
    profile = read_object(DATA / "profile-version-1.json")
    profile["timings"] |= {"weightsGBps": 1500, "cacheGBps": 1500}
    limits = {"memoryGiB": 80, "memoryGBps": 2000, "teraflops": 756}
    limits |= {"peerGBps": 450, "networkGBps": 50}
    speeds = []
    for changes in ({}, {"card": "Other", "limits": limits}):
        (path := tmp_path / "profile.json").write_text(json.dumps(profile | changes))
        out = plan("--profile", path)[1]
        assert f"{changes.get('card', 'H100')}, from {path}" in out
        speeds.append(int(rows(out)[0]["tok/s/device"].replace(",", "")))
    assert speeds[0] == speeds[1] < int(rows(plan()[1])[0]["tok/s/device"].replace(",", ""))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 8", "No split fits in --devices 8: the smallest takes 10"),
        ("--ms-per-token 2", "No split meets 2 ms a token: the fastest takes"),
        ("--card T4", "'T4' is no known card; use A100"),
        ("--ffn-card A2", "different makers"),
        ("--card A2 --transport ipc", "is for NVIDIA cards"),
        ("--card A2 --network tcp", "is for NVIDIA cards"),
        ("--card A2 --draft mtp", "refuses draft layers"),
        ("--draft-tokens 2", "need --draft"),
        ("--network nvlink", "needs an NVL72 card"),
        ("--card GB300 --network nvlink --devices 80", "within one rack of 72"),
        ("--network tcp --transport nixl-device", "give only one"),
        ("--card B300 --ffn-card GB300 --devices 4", "unlike cards need a node each"),
        ("--price T4=1", "'T4' is no known card"),
        ("--devices 4 --row unsplit", "no unsplit layout meets the goal"),
        ("--context 200k", "at most 163840 tokens"),
        ("--max-length 100", "use at least --context"),
        ("--quantization fp8", "already quantized"),
        ("--row 999", "the table ends at row"),
        ("--name Capital -o -", "cannot name a Service"),
    ],
)
def test_a_scenario_with_no_answer_says_what_to_change(plan, flags, message):
    code, _, err = plan(flags, model="deepseek-v3")
    assert (code, message in err) == (1, True), err


def test_a_folder_is_planned_and_no_file_is_replaced_unasked(afd, tmp_path):
    (folder := tmp_path / "3.1_Granite").mkdir()
    shutil.copy(DATA / "granite.json", folder / "config.json")
    (output := tmp_path / "afd.yaml").write_text("mine")
    assert main(["plan", str(folder), "-o", str(output)]) == 1
    assert output.read_text() == "mine"
    assert main(["plan", str(folder / "config.json"), "-o", str(output), "--force"]) == 0
    assert yaml.safe_load(output.read_text())["spec"]["model"]["name"] == str(folder)
    assert afd("validate", "-f", output).stdout == "model-3-1-granite is valid\n"


def test_a_model_that_cannot_be_fetched_is_named(afd, tmp_path):
    done = afd("plan", "org/absent", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    assert (done.returncode, "--config FILE" in done.stderr) == (1, True)
    assert done.stderr.startswith("cannot fetch config.json of org/absent")


@pytest.mark.parametrize("flag", ["--claim", "--token-secret"])
def test_a_name_that_kubernetes_would_refuse_is_refused(plan, capsys, flag):
    with pytest.raises(SystemExit):
        plan(f"{flag} My_Models")
    assert f"{flag}: 'My_Models' is no Kubernetes name" in capsys.readouterr().err
