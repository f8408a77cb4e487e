"""A sweep in pieces, on any executor."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace

from ._sweep_c import Measurement, Request

# A job takes a second or two. Workers compile only the candidates of the jobs that they get.
JOB_VALUES, JOB_CANDIDATES = 1 << 25, 32


def run_job(request: Request) -> dict[str, list[bytes]]:
    part = Measurement(request)
    part.run(lambda _: True)
    return {name: part.losses(index) for index, name in enumerate(part.sizes())}


def group_tensors(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    group: list[str] = []
    values = 0
    for name, size in sizes.items():
        if group and values + size > JOB_VALUES:
            yield group
            group, values = [], 0
        group.append(name)
        values += size
    yield group


def job_for(whole: Request, names: list[str], specs: list[str]) -> Request:
    arrays = None if whole.arrays is None else {name: whole.arrays[name] for name in names}
    layers = {name: whole.layers[name] for name in names}
    chosen = replace(whole, arrays=arrays, layers=layers, tensors=names, also=(), skip=())
    return replace(chosen, specs=specs, axes={})


def run_on(
    executor: Executor, whole: Measurement, request: Request, hear: Callable[[float], object]
) -> None:
    sizes, specs = whole.sizes(), whole.candidates()
    indexes = {name: index for index, name in enumerate(sizes)}
    # A job has too few of the tensors to tell their layers.
    request = replace(request, layers=whole.layers())
    jobs = []
    try:
        for first in range(0, len(specs), JOB_CANDIDATES):
            for names in group_tensors(sizes):
                job = job_for(request, names, specs[first : first + JOB_CANDIDATES])
                jobs.append((first, names, executor.submit(run_job, job)))
        for done, (first, names, future) in enumerate(jobs, 1):
            losses = future.result()
            for name in names:
                whole.record(indexes[name], first, losses[name])
            hear(done / len(jobs))
    except BaseException:
        for _, _, future in jobs:
            future.cancel()
        raise
