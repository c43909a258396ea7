"""Plans the FFN sets, given the servers.

Servers and sets fit each other only within one link. So a link keeps the sets that its servers
call for, draining servers included, and each link's first set comes before any link's second.
"""

from collections import Counter

from afd_operator.planner.failures import fill_gaps
from afd_operator.planner.goal import Goal
from afd_operator.planner.rolling import Rolling
from afd_operator.planner.steps import Plan
from afd_operator.planner.units import Group


def plan_sets(
    plan: Plan, goal: Goal, sets: list[Group], serving: Counter[str], draining: Counter[str]
) -> list[Group]:
    """The counters hold servers, by link. Returns the sets that stay."""
    rolling = Rolling(plan, goal, "ffn")
    kept = _retire(rolling, sets, serving, draining)

    links = [*sorted(serving.keys() - {goal.link}), *([goal.link] if goal.wanted("ffn") else [])]
    bare = [link for link in links if all(each.link != link for each in kept)]
    changing_link = not goal.rollout.paused and serving.keys() - {goal.link}
    if bare or changing_link:
        kept = _make_room(plan, goal, kept, len(bare))
    room, added = goal.most_sets - len(kept), Counter[str]()
    for link in bare:
        revision = goal.current["ffn"] if link == goal.link else goal.proven("ffn", link)
        if link == goal.link and any(each.link == link for each in sets):
            # Its last set was just retired, and the update goes on below.
            continue
        if revision:
            added[link] = plan.add_groups(revision, min(room, 1))
            room -= added[link]

    fill_gaps(plan, goal, kept)
    for link in serving.keys() - {goal.link, *bare}:
        # An old link gets back what it lost, once the new one has what its own servers call for.
        counts = Counter(each.link for each in kept) + added
        carry = goal.sets_to_carry
        if counts[goal.link] >= carry(serving[goal.link]) and (
            revision := goal.proven("ffn", link)
        ):
            room -= plan.add_groups(revision, min(carry(serving[link]) - counts[link], room))
    fallback = goal.fallback("ffn")
    fitting = [each for each in kept if each.link == goal.link]
    rolling.grow(
        fitting,
        room,
        fallback if fallback and fallback.link == goal.link else None,
        added[goal.link],
    )
    return kept


def _retire(
    rolling: Rolling, sets: list[Group], serving: Counter[str], draining: Counter[str]
) -> list[Group]:
    plan, goal = rolling.plan, rolling.goal
    carry, wanted = goal.sets_to_carry, goal.wanted("ffn")
    fitting = [each for each in sets if each.link == goal.link]
    held = carry(min(serving[goal.link], goal.replicas) + draining[goal.link])
    kept = rolling.retire(fitting, max(wanted, min(held, len(fitting))))

    spare, frozen = [], goal.rollout.paused and goal.sets_for(goal.replicas)
    for link in sorted({each.link for each in sets} - {goal.link}):
        linked = [each for each in sets if each.link == link]
        needed = carry(serving[link] + draining[link])
        if not serving[link]:
            # A set that has yet to load is of no use to a server that is about to stop.
            needed = min(needed, sum(each.ready for each in linked))
        kept += linked[:needed]
        if needed or frozen:
            spare += linked[needed:]
        else:
            plan.delete(linked, "Outdated")
    if frozen:
        return kept + spare
    spare.sort(key=lambda each: not each.ready)
    return kept + rolling.retire_outdated(spare, kept, wanted)


def _make_room(plan: Plan, goal: Goal, sets: list[Group], places: int) -> list[Group]:
    """Takes from the links that have more than one set, as far as maxUnavailable allows."""
    kept = sorted(sets, key=lambda each: not each.ready)
    for each in kept[::-1]:
        ready = sum(other.ready for other in kept)
        dispensable = not each.ready or ready > goal.fewest("ffn", goal.wanted("ffn"))
        has_sibling = sum(other.link == each.link for other in kept) > 1
        if len(kept) + places > goal.most_sets and dispensable and has_sibling:
            kept.remove(each)
            plan.delete([each], "Outdated")
    return kept
