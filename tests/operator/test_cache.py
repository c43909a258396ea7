"""News may arrive in any order, and the view must still never go back in time."""

import itertools

import pytest

from afd_operator.kube.cache import Cache, Key
from afd_operator.kube.kinds import POD, PROVISIONING_REQUEST

OWNER = {"metadata": {"name": "demo", "namespace": "one", "uid": "owner"}}


def pod(version, uid="pod", owner="owner"):
    metadata = {"name": uid, "namespace": "one", "uid": uid, "resourceVersion": str(version)}
    metadata |= {
        "labels": {"serving.afd.dev/deployment": "demo"},
        "ownerReferences": [{"uid": owner}],
    }
    return {"metadata": metadata}


NEWS = {
    "listed before it was made": lambda cache: cache.replace(POD, None, [], 5),
    "created": lambda cache: cache.put(POD, pod(9)),
    "changed": lambda cache: cache.put(POD, pod(10)),
    "listed": lambda cache: cache.replace(POD, None, [pod(10)], 11),
    "deleted": lambda cache: cache.remove(POD, pod(12)),
    "listed after it was deleted": lambda cache: cache.replace(POD, None, [], 13),
    "another namespace listed": lambda cache: cache.replace(POD, "two", [], 99),
}


@pytest.mark.parametrize(
    ("news", "expected"),
    [
        (["listed before it was made", "created", "another namespace listed"], [pod(9)]),
        (["created", "changed", "listed"], [pod(10)]),
        (["created", "changed", "listed", "deleted", "another namespace listed"], []),
        (["created", "changed", "listed after it was deleted"], []),
    ],
)
def test_the_order_of_news_does_not_matter(news, expected):
    for order in itertools.permutations(news):
        cache = Cache(lambda key: None)
        for item in order:
            NEWS[item](cache)
        assert cache.owned(POD, OWNER) == expected, order


def test_only_a_change_is_announced():
    announced = []
    cache = Cache(announced.append)
    for item in ("changed", "created", "changed", "listed", "deleted", "deleted"):
        NEWS[item](cache)
    assert announced == [Key("one", "demo")] * 2


def test_what_a_failing_pass_makes_and_removes_for_its_pods_does_not_start_another():
    announced = []
    cache = Cache(announced.append)
    cache.put(PROVISIONING_REQUEST, pod(1))
    assert cache.owned(PROVISIONING_REQUEST, OWNER)
    cache.remove(PROVISIONING_REQUEST, pod(2))
    assert not announced
    cache.replace(PROVISIONING_REQUEST, None, [pod(3, "listed")], 3)
    assert announced == [Key("one", "demo")]


def test_pods_of_a_deleted_resource_of_the_same_name_are_not_ours():
    cache = Cache(lambda key: None)
    cache.put(POD, pod(1, "old", owner="forerunner"))
    cache.put(POD, pod(2))
    assert cache.owned(POD, OWNER) == [pod(2)]


@pytest.mark.parametrize("version", [6, 30], ids=["behind", "caught up"])
def test_a_list_from_a_restored_etcd_overrules_all_that_was_known(version):
    cache = Cache(lambda key: None)
    cache.put(POD, pod(20, "edited"))
    cache.put(POD, pod(21, "never made"))
    cache.remove(POD, pod(22, "back again"))
    restored = [pod(4, "edited"), pod(5, "back again")]
    cache.replace(POD, None, restored, version, cache.newest_version(POD, None))
    assert cache.owned(POD, OWNER) == restored
    cache.put(POD, made := pod(version + 1, "made since"))
    assert made in cache.owned(POD, OWNER)
