"""Whether a worker can take more streams: in seats, in blocks as its streams grow, and in the time of a step."""

from collections.abc import Collection

from baton.core.cost import Shape
from baton_scheduler.policy.need import Need
from baton_scheduler.policy.workers import Stream, Worker

STREAMS_SHARE = 0.9  # of a gap target. The rest is for prompts, and for the error of the estimate.
CPU_SHARE = 0.8  # of a gap target that a CPU worker aims at, as the services take its cores at odd times
LEAST_GAP_STEPS = 1.5  # a tighter target would leave a worker with one stream, and perhaps miss all the same


def gap_target_s(worker: Worker, itl_s: float) -> float:
    share = CPU_SHARE if worker.device == "cpu" else 1.0
    return max(share * itl_s, LEAST_GAP_STEPS * worker.prices.base_s)


def streams_s(worker: Worker, more: int = 0, more_context_tokens: int = 0) -> float:
    """A step of the worker's streams alone, with so many more."""
    return worker.prices.step_s(Shape(worker.sequences + more, 0, worker.context_tokens + more_context_tokens))


def blocks_to_start(worker: Worker, need: Need, choices: int) -> int:
    """The choices share the full blocks, and each has one more to write to."""
    return need.known_tokens // worker.link.block_size + choices


def most_choices(worker: Worker, need: Need) -> int:
    if need.choices == 1:
        return 1
    spare_blocks = worker.kv_blocks_total - blocks_to_start(worker, need, 0)
    return min(need.choices, worker.max_num_seqs, worker.max_num_batched_tokens, spare_blocks)


def has_room(worker: Worker, need: Need, itl_s: float | None, without: Collection[Stream] = ()) -> bool:
    """`without`: as if those streams had ended."""
    if worker.sequences == len(without):  # whatever it still reports as held is on its way to being freed
        return True
    choices, block_size = most_choices(worker, need), worker.link.block_size
    if worker.sequences - len(without) + choices > worker.max_num_seqs:
        return False
    if itl_s is not None and worker.cost:
        context_tokens = choices * need.context_tokens - sum(stream.context_tokens for stream in without)
        if streams_s(worker, choices - len(without), context_tokens) > STREAMS_SHARE * gap_target_s(worker, itl_s):
            return False
    held = worker.kv_blocks_held + worker.promised_blocks + blocks_to_start(worker, need, choices)
    spare_tokens = (worker.kv_blocks_total - held) * block_size - choices * need.expected_tokens
    if without:
        staying = [stream for stream in worker.streams.values() if stream not in without]
        return peak_growth(staying, block_size) <= spare_tokens + sum(stream.own_tokens for stream in without)
    if spare_tokens < 0 or spare_tokens >= worker.most_growth_tokens:
        return spare_tokens >= 0
    if worker.peak_growth_tokens is None:
        worker.peak_growth_tokens = peak_growth(worker.streams.values(), block_size)
    return worker.peak_growth_tokens <= spare_tokens


def peak_growth(streams: Collection[Stream], block_size: int) -> int:
    """The most tokens of KV that the streams will ever hold beyond today's. All grow in step, and some end early."""
    peak = freed = 0
    for ended, (steps, own_tokens) in enumerate(sorted((stream.tokens_left, stream.own_tokens) for stream in streams)):
        peak = max(peak, (len(streams) - ended) * (steps + block_size // 2) - freed)
        freed += own_tokens
    return peak


def free_share(worker: Worker, itl_s: float | None) -> float:
    """Of whichever room it has least of."""
    if not worker.sequences:
        return 1.0
    seats = worker.sequences / worker.max_num_seqs
    blocks = (worker.kv_blocks_held + worker.promised_blocks) / worker.kv_blocks_total
    time, base_s = 0.0, worker.prices.base_s
    if itl_s is not None and worker.cost:
        time = (streams_s(worker) - base_s) / (STREAMS_SHARE * gap_target_s(worker, itl_s) - base_s)
    return max(1 - max(seats, blocks, time), 0.0)
