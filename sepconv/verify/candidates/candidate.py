"""Runs a candidate's code, and tells a clean refusal from a fault."""

import dis
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from sepconv.problem_file import ProblemFile
from sepconv.python_file import one_line, run_python_file
from sepconv.verify.candidates.trial import Failure, Refusal, Trial

Watch = Callable[[str], AbstractContextManager[object]]  # is told which step of the candidate runs

_CUDA_FAULT = re.compile(
    r"CUDA (driver )?error|CUDA_ERROR_|CUBLAS_STATUS|CUDNN_STATUS_(EXECUTION|INTERNAL)|"
    r"Triton Error|illegal (memory access|instruction)|misaligned address|launch fail|"
    r"invalid configuration argument|too many resources requested"
)
# What assert, TORCH_CHECK and a constructor that lacks an argument raise
_REFUSING = (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError)
_NEVER_REFUSING = (SystemExit, RecursionError)
_HERE = str(Path(__file__).parents[2])


class Candidate:
    def __init__(
        self, path: Path, problem: ProblemFile, device: torch.device, watch: Watch = nullcontext
    ) -> None:
        self.path, self.problem, self.device, self.watch = path.absolute(), problem, device, watch
        self._earlier_frames = _compiled_frames()
        with self.running("the import", may_refuse=False):
            module = run_python_file(path)
        model_new = getattr(module, "ModelNew", None)
        if not (isinstance(model_new, type) and issubclass(model_new, nn.Module)):
            raise Failure("exception", "the file defines no nn.Module named ModelNew")
        self._model_new = model_new

    def build(self, trial: Trial, dtype: torch.dtype) -> nn.Module:
        positional, keywords = self.problem.constructor_call(trial.arguments)
        with self.running("the constructor"):
            model = self._model_new(*positional, **keywords).to(self.device)
            # As in KernelBench, a float32 model keeps whatever types it chose.
            return model if dtype == torch.float32 else model.to(dtype)

    @property
    def uses_compile(self) -> bool:
        return _compiled_frames() != self._earlier_frames

    def wait(self) -> None:
        if self.device.type == "cuda":
            # A launch raises the error that an unchecked launch before it left behind.
            torch.empty(1, device=self.device).fill_(0)
            torch.cuda.synchronize(self.device)

    @contextmanager
    def running(self, step: str, may_refuse: bool = True) -> Iterator[None]:
        """Turns whatever the candidate raises, or leaves on the GPU, into a Refusal or Failure."""
        with self.watch(step):
            try:
                try:
                    yield
                finally:
                    self.wait()  # a fault outranks the exception that it caused
            except (Failure, Refusal):
                raise
            except (Exception, SystemExit) as error:
                if may_refuse and self._is_refusal(error):
                    raise Refusal(self._describe(error)) from error
                raise failure_of(error, f"{step} raised {self._describe(error)}") from error

    def _is_refusal(self, error: BaseException) -> bool:
        is_fault = is_cuda_fault(error) or is_out_of_memory(error) or _is_build_error(error)
        if is_fault or isinstance(error, _NEVER_REFUSING):
            return False
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        assert last is not None
        code = last.tb_frame.f_code
        is_own = Path(code.co_filename) == self.path
        is_meant = is_own and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        return is_meant or isinstance(error, _REFUSING)

    def _describe(self, error: BaseException) -> str:
        if str(error).strip():
            return one_line(error)
        return f"{type(error).__name__}: {traceback.extract_tb(error.__traceback__)[-1].line}"


def failure_of(error: BaseException, message: str) -> Failure:
    if isinstance(error, SyntaxError):
        text = "".join(traceback.format_exception_only(error))
        return Failure("compile error", one_line(error), text)
    if _is_build_error(error):
        # Without ninja's long command lines
        lines = [it for it in str(error).splitlines() if "-DTORCH_EXTENSION_NAME" not in it]
        errors = (it.strip() for it in lines if re.search(r"\b(error|fatal) *(#[\w-]+)?:", it))
        return Failure("compile error", next(errors, "the build failed"), "\n".join(lines))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [it for it in frames if not it.filename.startswith(_HERE) and it.name != "__exit__"]
    details = "".join(traceback.format_list(theirs) + traceback.format_exception_only(error))
    if is_out_of_memory(error):
        return Failure("out of memory", message, details)
    if is_cuda_fault(error):
        return Failure("CUDA error", message)  # it surfaces late, so a traceback would mislead
    return Failure("exception", message, details)


def is_cuda_fault(error: BaseException) -> bool:
    return _CUDA_FAULT.search(str(error)) is not None


def is_out_of_memory(error: BaseException) -> bool:
    is_on_cpu = "DefaultCPUAllocator" in str(error)  # a plain RuntimeError
    return is_on_cpu or isinstance(error, (torch.OutOfMemoryError, MemoryError))


def _compiled_frames() -> int:
    """Importing Dynamo to ask would take seconds."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.utils.counters["frames"]["total"] if dynamo else 0


def _is_build_error(error: BaseException) -> bool:
    return isinstance(error, SyntaxError) or str(error).startswith("Error building extension")
