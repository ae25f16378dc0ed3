"""Runs all of PyTorch's test databases through `lowtide.optimize`: python -m tests.databases [words of cases' names]"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from multiprocessing.connection import wait

import torch

from lowtide.formats.files import cache_folder
from tests.databases.cases import check, every_case

PER_PROCESS = 25


def work(cases, most, pipe):
    for case in cases:
        try:
            pipe.send((check(case, most), ""))
        except Exception as error:  # noqa: BLE001
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send((0, f"{type(error).__name__} in {place.name}: {' '.join(str(error).split())[:400]}"))


def outcomes(cases, most, jobs):
    """Each case with its count of loops and its fault. A process that dies fails only the case that it was at."""
    context, running = multiprocessing.get_context("fork"), {}
    shares = [cases[at : at + PER_PROCESS] for at in range(0, len(cases), PER_PROCESS)][::-1]
    while shares or running:
        while shares and len(running) < jobs:
            ours, theirs = context.Pipe(duplex=False)
            (process := context.Process(target=work, args=(share := shares.pop(), most, theirs))).start()
            theirs.close()
            running[ours] = process, share
        for pipe in wait(list(running)):
            process, share = running[pipe]
            try:
                outcome = pipe.recv()
                yield share.pop(0), *outcome
            except EOFError:
                process.join()
                del running[pipe]
                if share:
                    yield share.pop(0), 0, f"the process ended with {process.exitcode}"
                    shares += [share] if share else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--most", type=int, help="loops for each case; all by default")
    options = parser.parse_args()
    cases = [case for case in every_case() if not options.words or any(word in case.name for word in options.words)]
    torch.set_num_threads(1)
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder:  # thousands of plans would push the user's own out of the store
        for purpose in ("kernels", "allocator", "tracker"):
            cache_folder(purpose).mkdir(parents=True, exist_ok=True)
            os.symlink(cache_folder(purpose), f"{folder}/{purpose}")  # noqa: PTH211
        os.environ["LOWTIDE_CACHE"] = folder
        check(next(case for case in every_case() if case.name == "optim/SGD/float32"), 1)  # loads the compiled code
        for case, count, fault in outcomes(cases, options.most, options.jobs):
            tally.update(cases=1, loops=count, faults=int(bool(fault)))
            print(f"FAILED {case.name}: {fault}" if fault else f"ok     {case.name}: {count}", flush=True)
    print(f"{tally['faults']} of {tally['cases']} cases failed; {tally['loops']} loops gave eager's bits")
    return bool(tally["faults"] or not cases)


if __name__ == "__main__":
    sys.exit(main())
