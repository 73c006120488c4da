"""Run the benchmark that the command line names."""

import signal
import sys

from benchmarks.benchmark import CannotRun
from benchmarks.parser import parse
from benchmarks.runner import report
from benchmarks.runner.rounds import run


def main(argv: list[str] | None = None) -> int:
    benchmark, options = parse(argv)
    try:
        results = run(benchmark, options)
    except CannotRun as error:
        sys.exit(str(error))
    figures, verdicts = report.figures(results, benchmark.introduction), benchmark.judge(results)
    print(*filter(None, [figures, report.targets(verdicts), report.changes(results)]), sep="\n\n")
    if options.table:
        options.table.write_text(figures + "\n")
    if benchmark.finish:
        benchmark.finish(results, options)
    failed = any(record.failures for record in results.records.values())
    missed = any(verdict.outcome == "miss" for verdict in verdicts)
    return int(failed or (missed and benchmark.strict))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the measured processes are ended too
    sys.exit(main())
