"""Times this checkout of paceline beside its peers, on the same requests, and prints the ratios.

    python -m benchmarks.compare qwen3-0.6b --vllm VENV/bin/python
    python -m benchmarks.compare llama-3.1-8b --layers 8 --checkout ../old --fail-below 0.97
    python -m benchmarks.compare HuggingFaceTB/SmolLM2-135M-Instruct --workloads cpu \\
        --llama-cpp VENV/bin/python

All engines start side by side, each in a process of its own, and then take turns run by run.
docs/performance.md describes the workloads and the method.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.compare.engines import ROOT, Contender, Engine, EngineFailed
from benchmarks.compare.models import SHAPES, Model, find_model
from benchmarks.compare.report import OURS, Report
from benchmarks.compare.workloads import SETS, WORKLOADS, Workload

_MOST_ATTEMPTS = 8


def interpreter(text: str) -> str:
    if path := shutil.which(text):
        return path
    raise argparse.ArgumentTypeError(f"{text} is not a program")


def source_folder(text: str) -> Path:
    for folder in (Path(text, "src"), Path(text)):
        if (folder / "paceline" / "__init__.py").is_file():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{text} has neither src/paceline nor paceline")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        epilog=f"shapes: {' '.join(SHAPES)}\n\nworkloads: {' '.join(WORKLOADS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a shape, folder or hub name")

    add = parser.add_argument_group("peers").add_argument
    pythons = {"type": interpreter, "metavar": "PYTHON"}
    add("--vllm", **pythons, action="append", default=[], help="one with vLLM; may be repeated")
    add("--llama-cpp", **pythons, help="one with llama-cpp-python")
    add("--checkout", type=source_folder, metavar="FOLDER", help="another copy of paceline")

    add = parser.add_argument_group("engines").add_argument
    for flag, whose in (("", "every engine"), ("own-", "this checkout"), ("peer-", "the peers")):
        add(f"--{flag}options", type=json.loads, default={}, metavar="JSON", help=f"for {whose}")
    each = {"nargs": "+", "default": [0]}
    add("--layers", type=int, **each, help="one number, or one for each model; 0 keeps them all")
    add("--cache-gib", type=float, **each, help="likewise; 0 is what the workloads need")
    add("--apart", action="store_true", help="one engine at a time, with all memory; times starts")
    add("--warm-start", action="store_true", help="with --apart, also time a second start")
    add("--timeout", type=float, default=900, help="seconds for a start or a batch")

    add = parser.add_argument_group("runs").add_argument
    names = {"choices": [*WORKLOADS, *SETS], "metavar": "NAME", "default": ["gpu"]}
    add("--workloads", nargs="*", **names, help=f"or sets of them: {', '.join(SETS)}; default: gpu")
    add("--rounds", type=positive, default=3, help="the fewest runs of a workload on each engine")
    add("--min-seconds", type=float, default=3, help="a quick workload gets more, for this long")
    add("--shrink", type=positive, default=1, metavar="N", help="divide the workloads' sizes by N")

    add = parser.add_argument_group("results").add_argument
    add("--fail-below", type=float, default=0, metavar="RATIO", help="exit with 1 under this ratio")
    add("--output", type=Path, metavar="FILE", help="append each figure as a line of JSON")
    add("--label", help="the name of these figures in that file; default: the model's")
    add("--logs", type=Path, metavar="FOLDER", help="keep the engines' logs here")

    args = parser.parse_args()
    for name in ("layers", "cache_gib"):
        if len(values := getattr(args, name)) not in (1, len(args.models)):
            parser.error(f"--{name.replace('_', '-')} takes one value, or one for each model")
        setattr(args, name, values * (len(args.models) // len(values)))
    if args.warm_start and not args.apart:
        parser.error("--warm-start needs --apart")
    return args


def settled_rate(engine: Engine, workload: Workload, vocab_size: int, run: int) -> float:
    """A run in which the peer compiles a kernel is repeated, with other prompts."""
    for attempt in range(_MOST_ATTEMPTS):
        before = engine.count_compilations()
        rate = workload.rate(engine.generate, vocab_size, run + attempt * 10**6)
        if not (count := engine.count_compilations() - before):
            return rate
        print(
            f"  ({engine.contender.name} compiled {count} kernels at {rate:,.1f} tok/s)", flush=True
        )
    raise RuntimeError(
        f"{engine.contender.name} compiled kernels in {_MOST_ATTEMPTS} runs in a row."
    )


class Comparison(ExitStack):
    """The engines of one model. One that fails is reported and left out, and the rest go on."""

    def __init__(self, args: argparse.Namespace, model: Model, cache_gib: float, report: Report):
        super().__init__()
        self.args, self.model, self.cache_gib, self.report = args, model, cache_gib, report
        contenders = [
            Contender(OURS, "paceline", sys.executable, ROOT / "src"),
            args.checkout and Contender("checkout", "paceline", sys.executable, args.checkout),
            *(
                Contender(f"vLLM {number}" if number > 1 else "vLLM", "vllm", python)
                for number, python in enumerate(args.vllm, 1)
            ),
            args.llama_cpp and Contender("llama.cpp", "llama_cpp", args.llama_cpp),
        ]
        self.contenders = [contender for contender in contenders if contender]
        self.engines: dict[str, Engine] = {}
        names = [name for given in args.workloads for name in SETS.get(given, [given])]
        self.workloads = {name: WORKLOADS[name].shrunk(args.shrink) for name in names}
        for name, workload in self.workloads.items():
            if workload.longest > model.context:
                sys.exit(
                    f"{name} needs a context of {workload.longest:,}, and {model.name} has "
                    f"{model.context:,}. Choose others with --workloads, or use --shrink."
                )

    def start(self, contender: Contender, compile_cache: Path | None = None) -> None:
        args, name, log = self.args, contender.name, None
        if args.logs:
            args.logs.mkdir(parents=True, exist_ok=True)
            log = args.logs / f"{self.model.folder.name}-{name}.log"
        options = self._engine_options(contender)
        engine = Engine(
            contender, options, timeout=args.timeout, log=log, compile_cache=compile_cache
        )
        self.engines[name] = self.enter_context(engine)

    def wait_until_ready(self) -> dict[str, list[float]]:
        """Returns the seconds that each engine has had to start."""
        seconds = {}
        for name, engine in list(self.engines.items()):
            try:
                seconds[name] = [engine.wait_until_ready()]
            except EngineFailed as error:
                self._drop(name, error)
                continue
            device = f", on {engine.facts['device']}" if "device" in engine.facts else ""
            print(f"{self.model.name}: {name} {engine.facts['version']}{device}", flush=True)
        return seconds

    def rates(self, workload: Workload) -> dict[str, list[float]]:
        """Each engine's rate in each run. The order of the turns is reversed after every run."""
        vocab_size = self.model.config["vocab_size"]
        rates: dict[str, list[float]] = {name: [] for name in self.engines}
        for run in self._run_numbers():
            if not rates:
                break
            for name in list(rates)[:: -1 if run % 2 else 1]:
                engine = self.engines[name]
                try:
                    if run < 0:
                        workload.warm_up(engine.generate, vocab_size)
                    else:
                        rates[name].append(settled_rate(engine, workload, vocab_size, run))
                except NotImplementedError as reason:
                    print(f"  ({name} is {reason})", flush=True)
                    del rates[name]
                except RuntimeError as error:
                    self._drop(name, error)
                    del rates[name]
        return rates

    def close(self) -> None:
        self.engines.clear()
        super().close()

    def _run_numbers(self) -> Iterator[int]:
        """-1 is the warm-up. Further runs come in twos, so that each engine goes first as often."""
        yield -1
        deadline, count = time.monotonic() + self.args.min_seconds, self.args.rounds
        yield from range(count)
        while time.monotonic() < deadline:
            yield from (count, count + 1)
            count += 2

    def _drop(self, name: str, error: Exception) -> None:
        self.report.fail(self.model.name, error)
        self.engines.pop(name).__exit__()

    def _engine_options(self, contender: Contender) -> dict:
        args, model, options = self.args, self.model, self.model.options
        is_vllm = contender.package == "vllm"
        if self.cache_gib or not args.apart:
            needs = [workload.cache_tokens() for workload in self.workloads.values()]
            # The margin is for the scales in the CPU's cache, and for a partly filled block.
            tokens = max([*needs, model.context * 17 // 16 + 256])
            size = int(self.cache_gib * 2**30) or tokens * model.cache_bytes_per_token
            options["kv_cache_memory_bytes"] = size
        if contender.name == OURS:  # greedy random weights repeat themselves, so drafts would hold
            options["speculative_config"] = {"method": "none"}
        own = args.own_options if contender.name == OURS else args.peer_options
        return options | (model.vllm_options if is_vllm else {}) | args.options | own


def run_side_by_side(comparisons: list[Comparison], report: Report) -> None:
    for comparison in comparisons:
        for contender in comparison.contenders:
            comparison.start(contender)
    for comparison in comparisons:
        comparison.wait_until_ready()
    for comparison in comparisons:
        print(comparison.model.name, flush=True)
        for name, workload in comparison.workloads.items():
            if rates := comparison.rates(workload):
                report.add(comparison.model.name, name, rates, "tok/s")
        comparison.close()


def run_apart(comparison: Comparison, report: Report) -> None:
    starts = ["cold_start", "warm_start"][: 1 + comparison.args.warm_start]
    figures: dict[str, dict] = {name: {} for name in [*starts, *comparison.workloads]}
    for contender in comparison.contenders:
        with tempfile.TemporaryDirectory() as compile_cache:
            for start in starts:
                comparison.start(contender, Path(compile_cache))
                figures[start] |= comparison.wait_until_ready()
                if start == starts[-1]:
                    for name, workload in comparison.workloads.items():
                        figures[name] |= comparison.rates(workload)
                comparison.close()
    for name, samples in figures.items():
        if samples:
            report.add(comparison.model.name, name, samples, "s" if name in starts else "tok/s")


def main() -> None:
    args = parse_arguments()
    report = Report(args.fail_below, args.output, args.label)
    with ExitStack() as stack:
        scratch, comparisons = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, layers, cache_gib in zip(args.models, args.layers, args.cache_gib, strict=True):
            try:
                model = find_model(name, scratch, layers)
            except (OSError, ValueError) as error:
                sys.exit(f"{name} is not a shape (see --help), and no model was found: {error}")
            comparisons.append(stack.enter_context(Comparison(args, model, cache_gib, report)))
        if args.apart:
            for comparison in comparisons:
                run_apart(comparison, report)
        else:
            run_side_by_side(comparisons, report)
    if report.failures:
        sys.exit("\n".join(["Failed:", *report.failures]))


if __name__ == "__main__":
    main()
