"""Checks that need a CUDA stream: launches on the current one, and capture into a graph."""

import torch

from sepconv.python_file import one_line
from sepconv.verify.candidates.run import Run
from sepconv.verify.candidates.trial import Failure, Refusal
from sepconv.verify.candidates.values import expect_right

_DELAY_CYCLES = 400_000_000  # about 0.2 s: far longer than the host takes to queue a call
_STREAMS = 2  # one might share a hardware queue with the default stream, which would hide a fault


def check_stream(run: Run) -> None:
    """The input is written late, on a side stream. A kernel on any other sees the old one."""
    expect_right(run, run.call(), "on the default stream")
    for _ in range(_STREAMS):
        fresh = run.fill(torch.empty_like(run.input))
        stream = torch.cuda.Stream()
        run.candidate.wait()
        with run.libraries(), run.candidate.running("forward"), torch.cuda.stream(stream):
            # The first pass fills this stream's memory pool, since cudaMalloc may synchronise.
            run.as_output(run.model(run.input)).clone()
            torch.cuda.synchronize()
            torch.cuda._sleep(_DELAY_CYCLES)
            run.input.copy_(fresh)
            output = run.as_output(run.model(run.input)).clone()
        if run.wrong_in(output):
            expect_right(run, run.call(), "on the default stream")
            raise Failure(
                "wrong stream",
                "it is right on the default stream and wrong on another; launch with "
                "<<<blocks, threads, 0, c10::cuda::getCurrentCUDAStream()>>>",
            )


def check_graph(run: Run) -> None:
    """A failed capture can leave PyTorch unusable, so the process should end after this."""
    expect_right(run, run.call(), "before the capture")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with run.libraries(), run.candidate.watch("a graph capture"):
        try:
            with torch.cuda.stream(stream):
                run.model(run.input)  # libraries set up their workspaces once for each stream
            with torch.cuda.graph(graph, stream=stream):
                output = run.model(run.input)
        except Exception as error:
            raise Refusal(one_line(error.__context__ or error)) from error
    run.fill(run.input)
    with run.candidate.running("a graph replay"):
        graph.replay()
    if run.wrong_in(run.as_output(output)):
        raise Refusal("a replay does not repeat all of its work")
