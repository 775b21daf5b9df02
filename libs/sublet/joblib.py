"""A joblib backend. Importing this registers it as "sublet", and changes no default. It needs the `joblib` extra."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

try:
    from joblib import ParallelBackendBase, register_parallel_backend
    from joblib._parallel_backends import AutoBatchingMixin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; install it with: pip install 'sublet[joblib]'", name=error.name
    ) from None

from sublet import Client, Executor, SubletError

# `Parallel` passes these to every backend. They are for those that use this machine.
_JOBLIBS_OWN = ("context", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder", "verbose")


class SubletBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's calls on lent GPUs. Other keyword arguments are those of `sublet.Executor`.

    Its workers serve one `Parallel` call after another, and end with the backend or at their idle timeout.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **settings: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._settings = settings
        self._gpu_count: int | None = None
        self._executor: Executor | None = None
        self._in_use: dict[str, Any] = {}
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """-1 is every GPU of the cluster. It counts as at least 2, since joblib runs 1 job in the caller's process."""
        if n_jobs == 0:
            raise ValueError("n_jobs is 0; give the most GPUs to use at once, or -1 for all")
        if n_jobs and n_jobs > 0:
            return n_jobs
        if self._gpu_count is None:
            cluster = {name: self._settings.get(name) for name in ("url", "state", "credentials")}
            with Client(**cluster) as client:
                self._gpu_count = len(client.gpus())
        return max(self._gpu_count + 1 + (n_jobs or -1), 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **given: Any) -> int:
        self.parallel = parallel
        self._settings |= {name: value for name, value in given.items() if name not in _JOBLIBS_OWN}
        count = self.effective_n_jobs(n_jobs)
        settings: dict[str, Any] = {"name": "joblib", "max_workers": count} | self._settings
        if self.inner_max_num_threads:
            threads = dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.inner_max_num_threads))
            settings["env"] = threads | dict(settings.get("env") or {})
        if count > 1 and settings != self._in_use:
            before, self._executor, self._in_use = self._executor, Executor(**settings), settings
            if before:
                before.shutdown(wait=False)
        return count

    def submit(self, func: Any, callback: Callable[[Future[Any]], None]) -> Future[Any]:
        assert self._executor, "joblib configures a backend first"
        future: Future[Any] = Future()
        if (shared := _writable_memmap(func.items)) is not None:
            future.set_exception(
                SubletError(
                    f"workers get a copy of the memmap {shared.filename}, so what they wrote to it would be lost; "
                    'return the results instead, and open a memmap that is only read with mode="r"'
                )
            )
        else:
            self._unfinished.add(future := self._executor.submit(func))
        future.add_done_callback(self._unfinished.discard)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in sorted(self._unfinished.copy(), key=lambda it: it.running()):
            future.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()


def _writable_memmap(calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]]) -> Any:
    """An argument that joblib's own processes would share with the caller, and could write results to."""
    memmap = getattr(sys.modules.get("numpy"), "memmap", ())
    arguments = (it for _, args, kwargs in calls for it in (*args, *kwargs.values()))
    return next((it for it in arguments if isinstance(it, memmap) and it.mode in ("r+", "w+")), None)


register_parallel_backend("sublet", SubletBackend)
