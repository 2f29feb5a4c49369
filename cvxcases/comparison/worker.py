"""The child process in which `compare` runs solvers. It is killed if a solver hangs, and restarted if one crashes.

The parent writes pickled requests to the child's standard input. The child writes `HANDSHAKE` to its standard output,
followed by pickled replies and heartbeats. A reply is a `Row` and whether that row is final. There is one reply after
each stage of a request: startup, solve and certification. If the next stage times out, the last row is the result.
"""

import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import cvxpy as cp

from cvxcases.canonicalization import internals
from cvxcases.comparison.results import Row
from cvxcases.solving.certification import certify_any_solution
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.formulation_protocol import get_formulation
from cvxcases.solving.settings import OWN_SOLVER_NAME, Settings
from cvxcases.solving.solve import solve
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL

STARTUP_TIMEOUT_SECONDS = 120.0
WORKER_SCRIPT = "from cvxcases.comparison.worker import run_request_loop; run_request_loop()"
HANDSHAKE = b"cvxcases worker\n"
HEARTBEAT = "heartbeat"


def serialize_task(problem: cp.Problem, options: dict[str, Any]) -> bytes:
    """Return the pickle of a tuple that ends with the solver's `options` and `problem`.

    Unless `problem` is from a builder, the tuple starts with its expression nodes in postorder. The arguments of each
    node are then already memoized, so a deep expression does not exceed pickle's recursion limit.
    """
    node_by_id: dict[int, Any] = {}

    def visit_node(node: Any) -> None:
        if id(node) not in node_by_id:
            for arg in node.args:
                visit_node(arg)
            node_by_id[id(node)] = node

    if not get_formulation(problem):
        problem = cp.Problem(problem.objective, problem.constraints)  # without the solvers' caches
        for root in (problem.objective, *problem.constraints):
            visit_node(root)
    try:
        return pickle.dumps((*node_by_id.values(), options, problem))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"problem or a solver's options cannot be pickled for the worker process: {error}") from error


class Worker:
    """The parent's handle on a child interpreter that solves one problem at a time.

    It uses `subprocess`, because `multiprocessing` would rerun a script that has no main guard.
    """

    def __init__(self) -> None:
        self._process: Any = None

    def run_solver(
        self, solver: str, task: bytes, time_limit: float, progress_message: str, progress_start_time: float
    ) -> Row:
        """Run `solver` on `task`, which is from `serialize_task`, for at most `time_limit` seconds, and return its row.

        `progress_message` is written once to standard error, as soon as `time.perf_counter()` exceeds
        `progress_start_time`.
        """
        if self._process is None:
            self._start_process()
        with suppress(OSError):  # if the process has exited, the reply is None
            pickle.dump((solver, time_limit, internals.allocate_id(), task), self._process.stdin)
            self._process.stdin.flush()
        reason = f"The worker process did not start within {STARTUP_TIMEOUT_SECONDS:g} s."
        row = Row(solver, "time_limit", reason=reason)
        is_progress_pending = sys.stderr is not None  # with file=None, `print` would write to standard output
        certification_timeout = max(10.0, 3 * time_limit)
        for timeout in (STARTUP_TIMEOUT_SECONDS, time_limit, certification_timeout):
            deadline = time.perf_counter() + timeout
            while True:
                if is_progress_pending and time.perf_counter() > progress_start_time:
                    print(progress_message, file=sys.stderr, flush=True)
                    is_progress_pending = False
                with suppress(queue.Empty):
                    reply = self._replies.get(timeout=0.05)
                    break
                if time.perf_counter() > deadline:
                    self.stop_process()
                    return row
            if reply is None:
                exit_code = self.stop_process()
                return Row(solver, "crashed", reason=f"The worker process ended with exit code {exit_code}.")
            row, is_final = reply
            if is_final:
                break
        return row

    def stop_process(self) -> int | None:
        """Kill the child process and return its exit code, or return None if there is no process."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        with suppress(OSError):
            process.stdin.close()
        return process.wait()

    def _start_process(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([sys.executable, "-P", "-c", WORKER_SCRIPT], env=environment, **pipes)
        self._replies: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=_read_replies, args=(self._process.stdout, self._replies), daemon=True).start()


def _read_replies(stream: Any, replies: queue.Queue[Any]) -> None:
    """Put each reply from the child's output `stream` into `replies`, and None at the end of the stream."""
    with stream, suppress(EOFError, pickle.UnpicklingError):
        for line in stream:  # skip any text that the child printed during startup
            if line.endswith(HANDSHAKE):
                break
        while True:
            reply = pickle.load(stream)
            if reply != HEARTBEAT:
                replies.put(reply)
    replies.put(None)


def run_request_loop() -> None:
    """Run the main loop of the child process, until its standard input is closed or its parent exits."""
    reply_stream = os.fdopen(os.dup(1), "wb")
    write_lock = threading.Lock()
    os.dup2(2, 1)  # solvers write to file descriptor 1 from C, which would corrupt the replies
    warnings.simplefilter("ignore")
    reply_stream.write(HANDSHAKE)

    def send_reply(reply: Any) -> None:
        with write_lock:
            pickle.dump(reply, reply_stream)
            reply_stream.flush()

    def send_heartbeats() -> None:
        # The write fails once the parent has exited. A blocking read of stdin would detect that sooner, but on Windows
        # it blocks any other thread that loads a library.
        with suppress(OSError):
            while True:
                send_reply(HEARTBEAT)
                time.sleep(1.0)
        os._exit(0)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    with suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            for reply in _handle_request(*request):
                send_reply(reply)


def _handle_request(solver: str, time_limit: float, max_used_id: int, task: bytes) -> Iterator[tuple[Row, bool]]:
    """Solve and certify `task`. After each stage, yield the row to report if no other follows, and whether it is final.

    `max_used_id` is the last CVXPY id that the parent allocated. New ids must not collide with those in `task`.
    """
    try:
        internals.skip_ids(max_used_id)
        *_, options, problem = pickle.loads(task)
        x = cp.Variable()
        with suppress(cp.SolverError):  # a warm-up solve, so that the measured time excludes lazy imports
            _solve_problem(cp.Problem(cp.Minimize(x), [x >= 1]), solver, {})
        yield Row(solver, "time_limit", time_limit, reason=f"Stopped at time_limit={time_limit:g} s."), False

        start_time = time.perf_counter()
        _solve_problem(problem, solver, options)
        seconds = time.perf_counter() - start_time
        compile_seconds = problem.compilation_time or 0.0
        value = math.nan if problem.value is None else float(problem.value.real)
        build_row = partial(Row, solver, problem.status, seconds, compile_seconds, seconds - compile_seconds, value)
        yield build_row(reason="certify timed out."), False

        with enter_solve_context(problem):
            settings = Settings(DEFAULT_TOL, options.get("data_error", DEFAULT_DATA_ERROR))
            certificate = certify_any_solution(problem, settings)
        row = build_row(gap=certificate.gap, ok=certificate.ok, reason=certificate.reason, error=certificate.error)
        yield row, True
    except BaseException as error:  # a panic in a Rust solver is not an Exception
        yield Row(solver, "error", reason=str(error) or type(error).__name__), True


def _solve_problem(problem: cp.Problem, solver: str, options: dict[str, Any]) -> None:
    if solver == OWN_SOLVER_NAME:
        solve(problem, **options)
    else:
        problem.solve(**{"solver": solver, "warm_start": False} | options)
