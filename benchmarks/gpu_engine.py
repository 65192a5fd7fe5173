"""One engine on one GPU, with random weights, beside the GPU's own limits as measured in the same run."""

import argparse
import gc
import random
import statistics
import time
from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path

import torch
import triton

from baton.core.events import News, Returned
from baton.core.plan import Chunk
from baton.core.request import Attempt, Rank, Record, Sampling
from baton.engine.cuda_device import CudaDevice
from baton.engine.device import Work
from baton.engine.loop import EngineLoop
from baton.engine.packing import pack_batch
from baton.engine.runner import Runner
from baton.engine.startup import load_runner
from baton.kernels.cuda import CudaKernels
from baton.models.source import fetch
from baton.settings import EngineSettings, ModelSettings

LLAMA_8B = Path(__file__).parent / "shapes/llama-3.1-8b"
GPU = torch.device("cuda", 0)
_numbers = count()


class WatchedDevice(CudaDevice):
    """Brackets each launch with events. The GPU is idle from the end of one launch to the start of the next."""

    def __init__(self) -> None:
        super().__init__(GPU)
        self.launches: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def launch(self, work: Work) -> None:
        start = _event()
        super().launch(work)
        self.launches.append((start, _event()))

    def idle_share(self) -> float:
        torch.cuda.synchronize()
        idle = sum(before[1].elapsed_time(after[0]) for before, after in pairwise(self.launches))
        return idle / self.launches[0][0].elapsed_time(self.launches[-1][1])


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_of(work: Callable[[], object], repeats: int = 9) -> float:
    """The median time of `work` on the GPU, without the host's time to launch it."""
    work()
    torch.cuda.empty_cache()  # a capture cannot reclaim what earlier graphs have left
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    marks = [_event()]
    for _ in range(repeats):
        graph.replay()
        marks.append(_event())
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks)) / 1e3


def limits() -> tuple[float, float]:
    """Bytes read and written a second by a large copy, and FLOP/s of a large bf16 matmul."""
    source, target = torch.randn((2, 2**29), device=GPU)
    left, right = torch.randn((2, 8192, 8192), dtype=torch.bfloat16, device=GPU)
    # A kernel, since within a graph `copy_` goes to the slower copy engine.
    copy_s, matmul_s = seconds_of(lambda: torch.neg(source, out=target)), seconds_of(lambda: left @ right.T)
    return 2 * source.nbytes / copy_s, 2 * 8192**3 / matmul_s


def generate(runner: Runner, requests: int, prompt_tokens: int, output_tokens: int) -> list[float]:
    """Submits fresh prompts all at once. Returns when each output token arrived, in seconds from the start."""
    arrivals: list[float] = []

    def hear(news: News) -> None:
        if returned := [event for event in news.events if isinstance(event, Returned)]:
            raise RuntimeError(f"the work does not fit: {returned[0]}")
        arrivals.extend([time.perf_counter() - start] * len(news.tokens))

    loop = EngineLoop(runner, hear)
    for _ in range(requests):
        number = next(_numbers)
        prompt = tuple(random.Random(number).choices(range(runner.spec.vocab_size), k=prompt_tokens))
        record = Record(Attempt(str(number), 0), Rank(0, number), prompt, Sampling(seed=number), output_tokens)
        loop.post(lambda batcher, record=record: batcher.submit(record))
    start = time.perf_counter()
    while loop.iterate():
        pass
    return arrivals


def attention_rate(runner: Runner, deterministic: bool, sequences: int, context: int) -> float:
    """Bytes of KV read a second by decode attention, through all layers, on shuffled pages."""
    spec, pool, block_size = runner.spec, runner.pool, runner.limits.block_size
    width = -(-context // block_size)
    blocks = random.Random(0).sample(range(runner.block_count), sequences * width)
    packed = pack_batch([Chunk(context - 1, [0], blocks[i::sequences], 1) for i in range(sequences)], block_size)
    batch = packed.open(packed.parcel.words.to(GPU))
    queries = torch.randn((sequences, spec.query_heads * spec.head_size), dtype=pool.dtype, device=GPU)
    kernels = CudaKernels.for_device(GPU, spec.head_size, deterministic=deterministic)

    def attend() -> None:
        with kernels.step(1):
            for layer in range(spec.layers):
                kernels.attend(queries, batch, pool, layer, None)

    return sequences * context * pool[0].nbytes / block_size / seconds_of(attend)


def measure(model: ModelSettings, deterministic: bool, copy_rate: float) -> dict[str, float]:
    device, settings = WatchedDevice(), EngineSettings(deterministic=deterministic)
    runner = load_runner(fetch(model, weights=False), model, settings, lambda _: None, device)
    gc.collect()
    gc.freeze()  # as a worker does
    figures = {}

    device.launches.clear()
    arrivals = generate(runner, 1, 1000, 256)
    figures["one stream after 1,000 tokens, ms a token"] = 1e3 * (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)
    figures["  GPU idle with one stream, %"] = 100 * device.idle_share()
    figures["  first token, ms"] = 1e3 * arrivals[0]
    figures["prefill of 32 × 2,048, tokens/s"] = 32 * 2048 / generate(runner, 32, 2048, 1)[-1]

    streams = min(settings.max_num_seqs, runner.block_count // -(-2000 // settings.block_size))
    device.launches.clear()
    figures["1000 in, 1000 out, output tokens/s"] = streams * 1000 / generate(runner, streams, 1000, 1000)[-1]
    figures["  GPU idle under that load, %"] = 100 * device.idle_share()
    figures["  streams at once: what the pool holds"] = streams

    for part in runner.pool.split(512):
        part.normal_()
    for sequences, context in ((128, 1500), (32, 4096), (1, 65536)):
        share = attention_rate(runner, deterministic, sequences, context) / copy_rate
        figures[f"decode attention, {sequences} × {context:,}, % of copy"] = 100 * share
    gc.unfreeze()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(LLAMA_8B), help="a folder with a config, or a name on the hub")
    model = ModelSettings(parser.parse_args().model, load_format="dummy")
    copy_rate, matmul_rate = limits()
    print(f"{torch.cuda.get_device_name(GPU)}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"limits: copy {copy_rate / 1e12:.2f} TB/s, bf16 matmul {matmul_rate / 1e12:.0f} TFLOP/s", flush=True)
    columns = []
    for deterministic in (False, True):
        gc.collect()
        torch.cuda.empty_cache()
        columns.append(measure(model, deterministic, copy_rate))
    print(f"{'':46}{'default':>10}{'--deterministic':>17}")
    for name in columns[0]:
        print(f"{name:46}{columns[0][name]:10,.2f}{columns[1][name]:17,.2f}")


if __name__ == "__main__":
    main()
