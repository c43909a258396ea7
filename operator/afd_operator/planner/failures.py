"""Replaces the units that cannot recover, and slows down when replacements do not last."""

import dataclasses

from afd_operator.planner.goal import Goal
from afd_operator.planner.pods import Pod
from afd_operator.planner.steps import Deletion, Plan, Reason
from afd_operator.planner.troubles import CONFIG_ERROR, Trouble
from afd_operator.planner.units import Group

HURRIED_GRACE_SECONDS = 5


def clear_failures(plan: Plan, goal: Goal, groups: list[Group]) -> list[Group]:
    """Returns the groups that still have pods."""
    cleared = [_without_failures(plan, goal, group) for group in groups]
    return [group for group in cleared if group.pods]


def fill_gaps(plan: Plan, goal: Goal, groups: list[Group]) -> None:
    for group in groups:
        revision = goal.revisions.get(group.revision)
        for unit in group.units:
            if revision and unit.missing and not unit.ended:
                # Pods that join waiting peers take the names that those peers will look up.
                suffix = "" if unit.pods else plan.new_id()
                plan.create(revision, group.id, unit.missing, suffix)


def back_off(plan: Plan, goal: Goal) -> None:
    """Puts off the pods of a revision whose new pods something else keeps deleting."""
    retries = {name: each.retry_at for name, each in goal.recent.losses.items()}
    waiting = {name for name, retry_at in retries.items() if plan.now < retry_at}
    for name in waiting & {creation.revision.name for creation in plan.creations}:
        plan.wake(retries[name])
    plan.hold_back(lambda creation: creation.revision.name in waiting)


def vanishing(plan: Plan, goal: Goal) -> Trouble | None:
    """What to report while `back_off` puts pods off."""
    for name in sorted({creation.revision.name for creation in plan.held_back}):
        if (losses := goal.recent.losses.get(name)) and plan.now < losses.retry_at:
            return Trouble(
                "PodsVanish",
                f"new pods of revision {name} were deleted before they were ready, "
                f"{losses.count} times in a row; the next follow after "
                f"{losses.retry_at - losses.last_at:.0f} s. Their events, or the resource's, may "
                "name the queue, policy or controller that removes them",
            )
    return None


def _duplicates(group: Group) -> list[Pod]:
    """All but the best pod for each place. Of those that have ended, the last has the news."""

    def worth(pod: Pod) -> tuple[bool, bool, float]:
        return pod.ended, not pod.ready, -pod.created if pod.ended else pod.created

    best = {pod.index: pod for pod in sorted(group.pods, key=worth)[::-1]}
    return [pod for pod in group.pods if pod is not best[pod.index]]


def _without_failures(plan: Plan, goal: Goal, group: Group) -> Group:
    duplicates = _duplicates(group)
    plan.deletions += [Deletion(pod, "Duplicate") for pod in duplicates]
    # The rest is judged without them, so one that cannot be deleted holds up no replacement.
    group = dataclasses.replace(group, pods=tuple(p for p in group.pods if p not in duplicates))
    doomed: dict[Pod, Reason] = {}
    # It has run, and these are not the pods that it ran with.
    changed = goal.memory.rosters.get(group.id) not in (None, group.roster)
    for unit in group.units:
        if unit.ended and plan.now < unit.retry_at:
            # What ended keeps the unit's place meanwhile, and its log. The rest could only hang.
            doomed |= {pod: "MemberLost" for pod in unit.pods if not pod.ended}
            plan.wake(unit.retry_at)
        elif unit.ended:
            doomed |= dict.fromkeys(unit.pods, "PodEnded")
            plan.setbacks[group.revision] = unit.setback(plan.now)
        elif unit.lost_a_member or changed:
            doomed |= dict.fromkeys(unit.pods, "MemberLost")
    cannot_start = any(pod.trouble and pod.trouble.reason == CONFIG_ERROR for pod in group.pods)
    is_incomplete = cannot_start or any(unit.missing for unit in group.units)
    if is_incomplete and group.revision not in goal.revisions:
        # With its revision or its link Secret deleted, no matching pod can be made or started.
        doomed = dict.fromkeys(group.pods, "MemberLost")

    hurried = (changed and bool(group.roster)) or group.is_broken_collective
    plan.deletions += [Deletion(pod, reason, hurried) for pod, reason in doomed.items()]
    if hurried:
        # Once its first pod has finished its streams, a collective's others wait for nothing.
        patient = (pod for pod in group.stopping if pod.grace > HURRIED_GRACE_SECONDS)
        plan.deletions += [Deletion(pod, "MemberLost", hurried) for pod in patient if not pod.ended]
    return dataclasses.replace(
        group,
        pods=tuple(pod for pod in group.pods if pod not in doomed),
        stopping=(*group.stopping, *doomed),
    )
