import contextlib
import functools

import pytest

SERVERS_AT_ONCE = 8


@pytest.fixture(scope="package", autouse=True)
def _needs_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="package")
def under_mps():
    """Environment variables for NVIDIA's MPS, which runs processes on one GPU at the same time."""
    from benchmarks.mps import daemon

    with daemon() as variables:
        yield variables


@pytest.fixture
def start():
    from benchmarks.remote import Remote

    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(Remote(*args, **kwargs))
        )


@pytest.fixture(scope="package")
def server_queue(request, tmp_path_factory, under_mps):
    """For each selected case, its split server and an unsplit one that is named after its model."""
    from support.gpu_cases import CASES, write_model
    from support.gpu_comparison import arguments_for
    from support.private_network import private_network
    from support.server_queue import ServerQueue
    from support.servers import AfdRun, Unsplit

    folder = tmp_path_factory.mktemp("servers")
    path_of = functools.cache(lambda model: write_model(model, folder))

    def start(name):
        if name not in CASES:
            return Unsplit(path_of(name), arguments_for(name), folder / f"{name}.whole")
        case = CASES[name]
        model, engine = {"name": str(path_of(case.model))}, {"args": arguments_for(case.model)}
        spec = {"model": model, "engine": engine} | case.spec
        return AfdRun(spec, folder / name, under_mps if case.under_mps else {}, case.flags)

    tests = [item for item in request.session.items if "server_queue" in item.fixturenames]
    cases = {test: test.callspec.params["case"] for test in tests}
    needs = {test: (CASES[case].model, case) for test, case in cases.items()}
    with private_network(), contextlib.closing(ServerQueue(needs, start, SERVERS_AT_ONCE)) as queue:
        yield queue


@pytest.fixture
def servers(request, server_queue):
    server_queue.advance_to(request.node)
    return server_queue.running


@pytest.fixture(scope="package")
def baseline_of(server_queue):
    from support.gpu_cases import CASES
    from support.gpu_comparison import Baseline

    of_model = functools.cache(lambda model: Baseline(server_queue.running[model].wait()))
    return lambda case: of_model(CASES[case].model)
