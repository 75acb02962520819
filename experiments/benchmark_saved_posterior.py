"""The CPU time of `ppl-meta predict --posterior POSTERIOR QUERIES`, split into its parts.

The command runs once in this process, with a timer around every import. The pass is a second prediction of
QUERIES, including their decoding. All parts are thus measured under the same load.
"""

import builtins
import contextlib
import io
import runpy
import sys
import time
from typing import Any
from unittest import mock

import ppl_meta as pm


class ImportTimer:
    """Replaces `__import__`, and sums the CPU seconds of the outermost imports."""

    def __init__(self) -> None:
        self.seconds, self.is_importing, self.builtin_import = 0.0, False, builtins.__import__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.is_importing:
            return self.builtin_import(*arguments, **options)
        self.is_importing, start = True, time.process_time()
        try:
            return self.builtin_import(*arguments, **options)
        finally:
            self.is_importing, self.seconds = False, self.seconds + time.process_time() - start


def main(posterior_path: str, queries: str) -> None:
    sys.argv[1:] = ["predict", "--device", "cpu", "--posterior", posterior_path, queries]
    timer, start = ImportTimer(), time.process_time()
    with mock.patch("builtins.__import__", timer), contextlib.redirect_stdout(io.StringIO()):
        try:
            runpy.run_module("ppl_meta")
        except SystemExit as exit_request:
            if exit_request.code:
                raise
    total = time.process_time() - start
    posterior = pm.load_posterior(posterior_path, device="cpu")
    start = time.process_time()
    pm.predict_files(posterior, queries)
    pass_time = time.process_time() - start
    rest = total - timer.seconds - pass_time
    print(f"{total:.2f} s: imports {timer.seconds:.2f} s, one pass {pass_time:.2f} s, rest {rest:.2f} s")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
