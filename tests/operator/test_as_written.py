"""Manifests as people write them: each gives the pods that were meant, or is refused with a fix."""

import json
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from afd_operator.api import names
from afd_operator.api.resource import AFDDeployment
from afd_operator.api.variables import with_variable
from afd_operator.cli import main
from afd_operator.local.errors import RunError
from afd_operator.local.layout import expand, lay_out
from afd_operator.manifests.defaults import Images
from afd_operator.manifests.render import render
from afd_operator.manifests.revision import current_revisions
from support.operated import document

IMAGES = Images({"nvidia": "image"})
CLAIM = {"persistentVolumeClaim": {"claimName": "models"}}
CACHED = {"name": "org/model", "volume": CLAIM}
TLS = ["--ssl-certfile=/tls/tls.crt", "--ssl_keyfile", "/tls/tls.key"]
COLOCATE = {"colocate": True}
UPSTREAM = {"connector": {"name": "P2pNcclAFDConnector"}, "engine": {"image": "theirs"}}


def rendered(kind="Pod", **spec):
    made = render(AFDDeployment.parse(document(**spec)), IMAGES)
    return [each for each in made if each["kind"] == kind]


def engine(pod):
    return pod["spec"]["containers"][0]


def container(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "engine", **fields}]}}}


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def resolved(variables):
    """As a kubelet would. A valueFrom gives its field's path."""
    values = {}
    for each in variables:
        assert each["name"] not in values
        source = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        values[each["name"]] = source or expand(each.get("value", ""), values)
    return values


def after(args, flag):
    return [args[index + 1] for index, each in enumerate(args) if each == flag]


@pytest.fixture
def validate(tmp_path, capsys):
    """The exit status of `afd validate`, and its errors or warnings."""

    def run(text):
        spec = {"accelerator": "cpu"} | yaml.safe_load(text)
        (tmp_path / "f").write_text(json.dumps(document(**spec)))
        return main(["validate", "-f", str(tmp_path / "f")]), capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize("spec", [{}, {"connector": {"name": "none"}}, UPSTREAM])
@pytest.mark.parametrize(
    ("ipv6", "args", "hosts"),
    [
        (False, [], []),
        (True, [], ["::"]),
        (False, ["--host", "::"], ["::"]),
        (True, ["--host=0.0.0.0"], ["::"]),
    ],
)
def test_the_api_listens_on_the_clusters_family(spec, ipv6, args, hosts):
    resource = AFDDeployment.parse(document(**spec, attention={"args": args}))
    pod = current_revisions(resource, IMAGES, {}, ipv6=ipv6)["attention"]["data"]["pods"][0]
    assert after(engine(pod)["args"], "--host") == hosts
    assert "--host=0.0.0.0" not in engine(pod)["args"]


def test_on_ipv6_a_servers_other_pods_are_given_the_firsts_address():
    spread = {"attention": {"dataParallel": 2, "pods": 2}}
    resource = AFDDeployment.parse(document(topology=spread))
    pods = current_revisions(resource, IMAGES, {}, ipv6=True)["attention"]["data"]["pods"]
    first, second = map(engine, pods)
    *launcher, host, _, _ = second["command"]
    assert (first["command"], after(second["args"], "--data-parallel-address")) == (
        ["vllm", "serve"],
        [host],
    )
    said = subprocess.check_output([*launcher, "localhost", "echo", "localhost", "a"], text=True)
    assert said in ("127.0.0.1 a\n", "::1 a\n")


def test_afd_run_stays_on_loopback_whatever_the_host():
    resource = AFDDeployment.parse(document(engine={"args": ["--host", "::"]}))
    assert [after(pod.argv, "--host") for pod in lay_out(resource, 0, [])] == [["127.0.0.1"], []]


def test_a_read_only_root_gets_a_writable_tmp_unless_it_has_one():
    hardened = container(securityContext={"readOnlyRootFilesystem": True})
    model = CACHED | {"prefetch": True}
    [job] = rendered("Job", model=model, engine=hardened)
    pods = [*rendered(engine=hardened), *rendered(engine=hardened, topology=COLOCATE)]
    for pod in (*pods, job["spec"]["template"]):
        [name] = (m["name"] for m in engine(pod)["volumeMounts"] if m["mountPath"] == "/tmp")
        assert {"name": name, "emptyDir": {}} in pod["spec"]["volumes"]
    for path in ("/tmp", "/tmp/"):
        own = container(volumeMounts=[{"name": "mine", "mountPath": path}])
        ffn = engine(rendered(engine=hardened, ffn=own)[1])
        assert [m["name"] for m in ffn["volumeMounts"] if "/tmp" in m["mountPath"]] == ["mine"]


def probes(pod):
    found = (engine(pod)[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness"))
    return [each["httpGet"].get("scheme", "HTTP") if "httpGet" in each else "TCP" for each in found]


@pytest.mark.parametrize(
    ("spec", "server"),
    [
        ({}, ["HTTPS", "HTTPS", "HTTP"]),
        ({"topology": COLOCATE}, ["HTTPS", "HTTPS", "HTTP"]),
        ({"connector": {"name": "none"}}, ["HTTPS"] * 3),
        ({"attention": {"args": ["--ssl-cert-reqs=2"]}}, ["TCP", "TCP", "HTTP"]),
        (
            {"attention": container(livenessProbe={"httpGet": {"port": 9}})},
            ["HTTPS", "HTTP", "HTTP"],
        ),
    ],
)
def test_with_a_certificate_only_the_probes_of_the_api_change(spec, server):
    first, *others = rendered(engine={"args": TLS}, **spec)
    assert probes(first) == server
    assert first["metadata"]["annotations"]["prometheus.io/scheme"] == "https"
    for pod in others:
        assert probes(pod) == ["HTTP"] * 3
        assert names.TLS_ANNOTATION not in pod["metadata"]["annotations"]


def test_a_decode_server_with_a_certificate_calls_its_pool_over_tls():
    from afd_runtime.pairing.decode import SCHEME_VARIABLE

    pool = {"pool": "a", "phase": "decode"}
    servers = (rendered(disaggregation=pool, attention={"args": args})[0] for args in (TLS, []))
    assert [resolved(engine(each)["env"]).get(SCHEME_VARIABLE) for each in servers] == [
        "https",
        None,
    ]


POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        ([POD_IP, *env(VLLM_HOST_IP="$(POD_IP)")], [], {"VLLM_HOST_IP": "status.podIP"}),
        (env(HF_HOME="/models", HF_HUB_CACHE="$(HF_HOME)/x"), [], {"HF_HUB_CACHE": "/models/x"}),
        (env(A="$(HOME)/a", HOME="/h"), [], {"A": "/h/a"}),
        (env(A="1", B="$(A)b", C="$(B)c"), env(D="d", A="$(D)"), {"A": "d", "C": "dbc"}),
        (env(A="a", B="$(A)b"), env(A="$(A):more"), {"A": "a:more", "B": "a:moreb"}),
        (env(VLLM_HOST_IP="[$(VLLM_HOST_IP)]"), [], {"VLLM_HOST_IP": "[status.podIP]"}),
        (env(A="a", HOME="$$(A)"), [], {"HOME": "$(A)"}),
    ],
)
def test_a_variable_that_overrides_another_is_still_expanded(shared, own, expected):
    spec = {"model": CACHED, "engine": {"env": shared}, "attention": {"env": own}}
    assert expected.items() <= resolved(engine(rendered(**spec)[0])["env"]).items()
    together = resolved(engine(rendered(**spec, topology=COLOCATE)[0])["env"])
    for name, value in expected.items():
        assert together.get(f"AFD_ATTENTION_ENV_{name}", together.get(name)) == value


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data())
def test_an_override_leaves_no_reference_unexpanded_unless_it_closes_a_cycle(data):
    variables, uses = [], {}
    for name in data.draw(st.lists(st.sampled_from("ABCDE"), max_size=10)):
        dependents = {name}
        for _ in uses:
            dependents |= {each for each in uses if uses[each] & dependents}
        usable = sorted(uses.keys() - dependents | uses.keys() & {name})
        used = data.draw(st.sets(st.sampled_from(usable))) if usable else set()
        uses[name] = used - {name} | (uses[name] if name in used else set())
        value = "".join(f"$({each})" for each in sorted(used))
        variables = with_variable(variables, {"name": name, "value": value})
    assert "$" not in "".join(resolved(variables).values())


@pytest.mark.parametrize(
    ("given", "cache"),
    [
        ({}, "/models"),
        ({"HF_HOME": "/models"}, "/models/hub"),
        ({"ROOT": "/models", "HF_HOME": "$(ROOT)/hf"}, "/models/hf/hub"),
        ({"HUGGINGFACE_HUB_CACHE": "/models/old", "HF_HOME": "/models"}, "/models/old"),
        ({"HF_HOME": "/models", "HF_HUB_CACHE": "/models/own"}, "/models/own"),
        ({"HF_HOME": "/tmp/hf"}, "/models"),
        ({"HF_HOME": "$(HOME)/.cache/huggingface"}, "/models"),
        ({"HF_HOME": "${HOME}/.cache/huggingface"}, "/models"),
        ({"HF_HOME": "/scratch/$(USER)"}, "/models"),
        ({"HF_HOME": "/models/$(USER)"}, "/models/afd/hub"),
        ({"HOME": "/models", "HF_HOME": "$(HOME)/hf"}, "/models/hf/hub"),
        ({"HF_HOME": ""}, "/models"),
    ],
)
def test_each_hubs_cache_is_on_the_volume_and_where_the_user_put_it(given, cache):
    spec = {"model": CACHED, "engine": {"env": env(**given)}}
    [job] = rendered("Job", **spec | {"model": CACHED | {"prefetch": True}})
    for pod in (*rendered(**spec), *rendered(**spec, topology=COLOCATE), job["spec"]["template"]):
        values = resolved(engine(pod)["env"])
        assert (values["HF_HUB_CACHE"], values["MODELSCOPE_CACHE"]) == (cache, "/models")


@pytest.mark.parametrize(
    ("name", "loaded", "claim"),
    [
        ("hf://Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B", None),
        ("pvc://weights/qwen/v1/", "/models/qwen/v1", "weights"),
        ("pvc://weights", "/models", "weights"),
        ("s3://bucket/qwen", "s3://bucket/qwen", None),
    ],
)
def test_a_name_with_a_scheme_is_loaded_and_served_under_that_name(name, loaded, claim):
    server, ffn = pods = rendered(model={"name": name})
    for pod in pods:
        assert engine(pod)["args"][0] == loaded
        claims = [
            v.get("persistentVolumeClaim", {}).get("claimName") for v in pod["spec"]["volumes"]
        ]
        assert claims[-1] == claim
    assert (after(engine(server)["args"], "--served-model-name") or [loaded]) == [name]
    assert "--served-model-name" not in engine(ffn)["args"]


def test_the_prefetch_job_gets_the_hubs_own_name_and_afd_run_has_no_claims():
    [job] = rendered("Job", model={"name": "hf://org/model", "volume": CLAIM, "prefetch": True})
    assert engine(job["spec"]["template"])["args"] == ["org/model"]
    with pytest.raises(RunError, match="is a claim, which only a cluster has"):
        lay_out(AFDDeployment.parse(document(model={"name": "pvc://a/b"})), 0, [])


VOLUME = f"volume: {json.dumps(CLAIM)}"
REFUSED = {
    "model: {name: 'oci://r.example/q:1'}": "{image: {reference: r.example/q:1}}",
    "model: {name: 'https://huggingface.co/Qwen/Q3'}": "use the model's name, Qwen/Q3",
    "model: {name: 'hf.co/Qwen/Q3/tree/v2'}": "Qwen/Q3, with revision: v2",
    "model: {name: 'a/Q3-GGUF:Q4_K_M'}": "GGUF is not supported",
    "model: {name: 'hf://Qwen/Q3:v2'}": "Qwen/Q3, with revision: v2",
    "model: {name: 'hf://Qwen/Q3/folder'}": "use hf://ORG/NAME",
    "model: {name: 'https://modelscope.cn/models/Qwen/Q3'}": "use Qwen/Q3, and set VLLM_USE_MODELS",
    "model: {name: 'file:///models/q'}": "use the path alone: /models/q",
    "model: {name: 'ftp://example.com/q'}": "copy it to a claim",
    """model: {name: '"Qwen/Q3"'}""": "its quotes are part of the name",
    "model: {name: ~/models/q}": "write the whole path",
    "model: {name: '${MODEL}'}": "write its value",
    "model: {name: 'Qwen/Q3 '}": "remove the white space",
    "model: {name: 'pvc:///q'}": "use pvc://CLAIM/FOLDER",
    "model: {name: 'pvc://a/../etc'}": "a folder inside it",
    "model: {name: 'pvc://a/q', prefetch: true}": "nothing to fetch",
    f"model: {{name: 'pvc://a/q', {VOLUME}}}": "already names a volume",
    f"model: {{name: 's3://a/q', prefetch: true, {VOLUME}}}": "nothing to fetch",
    f"model: {{name: /mnt/models/qwen, {VOLUME}}}": "such as /models/qwen",
    f"model: {{name: /dev/shm/qwen, {VOLUME}}}": "outside model.volume",
    f"model: {{name: ./qwen, {VOLUME}}}": "such as /models/qwen",
    f"model: {{name: /models-2/qwen, {VOLUME}}}": "outside model.volume",
    "engine: {args: [--enable-lora]}": "spec.engine.args: --enable-lora cannot be used",
    "ffn: {args: [--enable-eplb]}": "spec.ffn.args: --enable-eplb cannot be used",
    "engine: {args: [$(A)], env: [{name: A, value: --enable-dbo}]}": "follows no flag",
    "engine: {args: [--x, $(A)], env: [{name: A, value: --enable-dbo}]}": "microbatches to 2",
    "attention: {args: [--host, 127.0.0.1]}": 'remove it, or use "::"',
    "attention: {args: [--ssl-keyfile=/key]}": "add --ssl-certfile",
    """engine: {args: ['--hf-overrides=''{"a": 1}''']}""": """as '--hf-overrides={"a": 1}'""",
    """engine: {args: [--additional-config, '''{"a": 1}''']}""": """as '{"a": 1}'""",
    """engine: {args: ['--api-key="key"']}""": "as --api-key=key",
    "engine: {args: [--api-key=\u201ckey\u201d]}": "as --api-key=key",
    "engine: {args: [--seed=1 --enforce-eager]}": "[--seed=1, --enforce-eager]",
    "engine: {args: [--seed, 1 --enforce-eager]}": "['1', --enforce-eager]",
    "engine: {args: [--seed 1]}": "write --seed=1 or use two items",
    "engine: {args: [-cc.mode 0]}": "['-cc.mode', '0']",
    "engine: {args: [' --enforce-eager']}": "[--enforce-eager]",
    """engine: {args: ['--hf-overrides {"a": 1}']}""": "with = before its value",
    "engine: {args: ['--seed=1 \\']}": "[--seed=1]",
    "engine: {args: ['--seed=1\\']}": "ends in a backslash",
    "engine: {args: [--seed=1, '\\']}": "only in a shell",
    "engine: {args: [\u2014seed=1]}": "write --seed=1",
    "engine: {podTemplate: {spec: {containers: [{name: vllm}]}}}": "name it engine",
    "ffn: {podTemplate: {spec: {initContainers: [{name: a}]}}}": "a has no image; give it one",
    "engine: {resources: {limits: {memory: 64GB}}}": "write 64Gi",
    "engine: {resources: {limits: {memory: 512 MiB}}}": "write 512Mi",
    "engine: {resources: {limits: {memory: 64g}}}": "write 64Gi",
    "engine: {resources: {limits: {cpu: 500 m}}}": "write 500m",
    "engine: {resources: {limits: {cpu: 8 cores}}}": 'write "8"',
    f"ffn: {json.dumps(container(resources={'limits': {'memory': '64GB'}}))}": "write 64Gi",
    f"ffn: {json.dumps(container(env=env(A=1)))}": "env[0].value: 1 is read as a number",
    "ffn: {podTemplate: {spec: {nodeSelector: {gpu: true}}}}": 'put it in quotes: "true"',
    "ffn: {podTemplate: {spec: {securityContext: {runAsUser: '1'}}}}": "remove the quotes",
    "ffn: {replicas: 2}": "set spec.topology.minSets or spec.topology.serversPerSet",
    "topology: {ffn: {replicas: 2}}": "set spec.topology.minSets",
    "attention: {replicas: 2}": "move it to spec.replicas",
    "model: {name: a/b, volumes: []}": "set spec.model.volume\n",
    "service: {port: 80}": "always on port 8000",
    "service: {inferencePool: {port: 1, endpointPicker: {name: a}}}": "endpointPicker.port",
    "ffn: {tensorParallel: 2}": "move it to spec.topology.ffn.tensorParallel\n",
    "topology: {ffn: {sequenceParallel: true}}": "unknown field; ",
    "ffn: {nodeSelector: {a: b}}": "spec.ffn.podTemplate.spec.nodeSelector",
    "engine: {labels: {a: b}}": "spec.engine.podTemplate.metadata.labels",
    "engine: {requests: {cpu: 1}}": "move it to spec.engine.resources.requests\n",
    "connector: {type: tcp}": "unknown field; ",
}


@pytest.mark.parametrize("spec", REFUSED)
def test_what_is_sure_to_fail_gets_one_error_with_its_fix(validate, spec):
    status, [error] = validate(spec)
    assert status == 1
    assert REFUSED[spec] in f"{error}\n"


MOUNT = container(volumeMounts=[{"name": "a", "mountPath": "/mnt"}])
IN_MODELS = container(workingDir="/models")
COPIER = {"podTemplate": {"spec": {"initContainers": [{"name": "copy", "image": "b"}]}}}
ACCEPTED = {
    "engine: {args: ['--api-key=${KEY}']}": "${KEY} stays as it is, since no shell reads it",
    "engine: {args: [--download-dir, $HOME/x]}": "write $(HOME)",
    "ffn: {env: [{name: A, value: '${B:-x}'}]}": "spec.ffn.env: in A, ${B:-x} stays",
    """ffn: {env: [{name: A, value: '"1"'}]}""": "the quotes are part of its value",
    f"{{model: {{name: a/b, {VOLUME}}}, engine: {{env: [{{name: HF_HOME, value: /hf}}]}}}}": (
        "HF_HOME is /hf, which is outside model.volume, so models stay in /models"
    ),
    f"{{model: {{name: a/b, {VOLUME}}}, ffn: {{env: [{{name: HF_HOME, value: /models}}]}}}}": (
        "spec.ffn.env: only this role has HF_HOME"
    ),
    f"{{model: {{name: a/b, {VOLUME}}}, engine: {{env: [{{name: HF_HOME, value: /models}}]}}}}": "",
    f"{{model: {{name: a/b, {VOLUME}}},"
    " ffn: {env: [{name: HF_HUB_CACHE, value: /models}]}}": "",
    f"{{model: {{name: /opt/q, {VOLUME}}}, engine: {{image: mine}}}}": "unless the image has it",
    f"{{model: {{name: /mnt/q, {VOLUME}}}, engine: {json.dumps(MOUNT)}}}": "",
    f"{{model: {{name: /dev/shm/q, {VOLUME}}}, engine: {json.dumps(COPIER)}}}": "",
    f"{{model: {{name: ./q, {VOLUME}}}, engine: {json.dumps(IN_MODELS)}}}": "",
    "model: {name: /anywhere/with/no/volume}": "",
    "engine: {args: [--api-key=$(KEY), '--x=$${A}', --seed, '-1']}": "",
    """engine: {args: ['--hf-overrides={"a": "b --c d"}', '--hf-overrides.a="1"']}""": "",
    """engine: {args: [--chat-template, '"{{ a }}" --b "{{ c }}"']}""": "",
    "engine: {args: [--served-model-name, my model]}": "",
    "{engine: {podTemplate: {spec: {containers: [{name: a, image: b}]}}},"
    " ffn: {podTemplate: {spec: {containers: [{name: a, tty: true}]}}}}": "",
}


@pytest.mark.parametrize("spec", ACCEPTED)
def test_what_may_be_meant_is_valid_with_at_most_one_warning(validate, spec):
    status, warnings = validate(spec)
    assert status == 0
    assert [ACCEPTED[spec] in each for each in warnings] == [True] * bool(ACCEPTED[spec])


def test_a_stored_spec_that_is_now_refused_keeps_its_pods_and_can_be_scaled(deployment):
    pods = deployment.serve()
    deployment.edit(model={"name": "oci://r.example/q"}, attention={"args": TLS})
    assert "cannot be loaded" in deployment.condition("Ready", "InvalidSpec")["message"]
    deployment.edit(model={"name": "example/model"}, attention={"args": [*TLS, "--enable-lora"]})
    deployment.kubectl("scale", "afd", deployment.name, "--replicas=2")
    assert deployment.expect(2, 1).keys() > pods.keys()
    assert deployment.get()["status"]["url"].startswith("https://")
