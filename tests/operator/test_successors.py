"""An old set stays until a server has used the new one, as a real shard's status port tells."""

import time

from afd_operator.controller.successors import USE
from afd_runtime.status import serve_status
from support.links import ToyClient, ToyShard
from support.operated import READY, until

ADDRESS = "127.66.0.3"


def test_an_old_set_outlasts_a_new_one_that_no_server_reaches(operator, deployment):
    shard = ToyShard({"bind_host": ADDRESS}, host=ADDRESS)
    serve_status(shard.end.config, 1, 0, shard.server.health, shard.metrics.registry)
    pods = deployment.serve()
    [old] = deployment.pods("ffn")
    deployment.edit(ffn={"image": "newer"})
    [new] = deployment.expect(1, 2).keys() - pods.keys()
    until("the shard to be ready", lambda: not shard.server.health().not_ready)
    shard.server._listener._readiness.opened_at = time.perf_counter() - 100
    deployment.set_status([new], READY | {"podIP": ADDRESS})
    assert new in deployment.condition("Degraded", "SetNotReached")["message"]
    assert old in deployment.pods("ffn")

    client = ToyClient({}, ADDRESS).linked()
    deployment.expect(1, 1, without=[old])
    client.close()
    shard.close()


def test_only_a_shard_that_says_that_it_is_unused_is_held_back():
    answers = [
        (404, b"try /healthz"),
        *((200, b'{"unused_seconds": %s}' % s) for s in (b"null", b"3")),
    ]
    assert [USE.read(*answer) for answer in answers] == [None, None, "so far"]
