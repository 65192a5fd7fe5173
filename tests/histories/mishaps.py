"""What can go wrong. Each mishap notes the stages of the attempts that it meets."""

from tests.histories.node import TERM_S


def _current(world):
    return [(attempt, start.site) for attempt, start in world.starts.items() if world.dispatcher.is_current(attempt)]


def _victim(world, mishap):
    node = world.random.choice(world.nodes)
    for attempt, site in _current(world):
        sides = [side for side, stay in (("source", site.prefill), ("reader", site.decode)) if stay is node.stay]
        if sides:
            world.seen[mishap, sides[0] if len(sides) == 1 else "alone", world.stages[attempt]] += 1
    return node


def cancel(world):
    if live := [request_id for request_id in world.records if request_id not in world.endings]:
        queued = sorted(set(live) - {attempt.request_id for attempt, _ in _current(world)})
        request_id = world.random.choice(live + 3 * queued)
        stages = [world.stages[attempt] for attempt, _ in _current(world) if attempt.request_id == request_id]
        was_placed = any(attempt.request_id == request_id for attempt in world.starts)
        world.seen.update(("cancel", stage) for stage in stages or ["queued again" if was_placed else "queued"])
        world.end(request_id, "cancelled")
        world.dispatcher.abandon(request_id)


def death(world):
    """Another worker takes its place. The scheduler and its peers hear of it in their own time."""
    node = _victim(world, "death")
    world.nodes.remove(node)
    world.lanes.bury(node)
    world.lanes.send((node, world, "reports"), world.leave, node.stay)
    for peer in world.nodes:
        for attempt in [attempt for attempt, other in peer.peers.items() if other is node]:
            world.lanes.send((node, peer, attempt), peer.lose_peer, attempt)
    world.start_node(node.role)


def freeze(world):
    world.lanes.frozen.add(_victim(world, "freeze"))


def partition(world):
    world.lanes.cut_off.add(_victim(world, "partition"))


def give_up(world):
    for node in world.nodes:
        if node in world.lanes.frozen | world.lanes.cut_off:
            world.leave(node.stay)


def heal(world):
    world.lanes.frozen.clear()
    world.lanes.cut_off.clear()


def delay(world):
    """Time passes while messages are on their way, perhaps for longer than a lease."""
    world.seen.update(("delay", world.stages[attempt]) for attempt, _ in _current(world))
    world.now_s += world.random.choice([TERM_S / 4, TERM_S / 4, TERM_S])
    for node in world.nodes:
        node.later("timers", node.ring_timers)


def duplicate(world):
    """A report or a cancel comes again, after later ones."""
    if world.lanes.repeatable:
        lane, call = world.random.choice(world.lanes.repeatable)
        world.seen["duplicate", call.func.__name__] += 1
        world.seen.update(("duplicate", world.stages[attempt]) for attempt, _ in _current(world))
        world.lanes.send(lane, call)


def drain(world):
    node = world.random.choice(world.nodes)
    if node.stay in world.dispatcher.workers and not node.stay.draining:
        world.start_node(node.role)
        world.dispatcher.drain(node.stay)


def swap_roles(world):
    """Two workers may then each hold blocks for the other's prompt."""
    for node in world.nodes:
        node.role = "decode" if node.role == "prefill" else "prefill"
    for stay in world.dispatcher.workers:
        stay.role = "decode" if stay.role == "prefill" else "prefill"
    for stay in world.dispatcher.workers:
        if not stay.draining and world.dispatcher.fleet.placement != "colocate":
            world.dispatcher.links.add(stay)
    world.dispatcher.look_again()


WEIGHTS = {
    cancel: 2,
    death: 2,
    freeze: 2,
    partition: 2,
    give_up: 4,
    heal: 5,
    delay: 3,
    duplicate: 8,
    drain: 1,
    swap_roles: 2,
}
