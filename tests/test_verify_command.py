"""`sepconv verify`: its output, exit status and child processes, and the table of variants."""

import io
import json
import os
import re
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sepconv.cli import main
from sepconv.verify import installed
from sepconv.verify.candidates.sanitizer import SanitizedWorker
from sepconv.verify.candidates.serve import Setup
from sepconv.verify.candidates.trial import CannotVerify, Failure, Passed, Trial
from sepconv.verify.candidates.worker import Limits

HERE = Path(__file__).parent / "candidates"
DEPTHWISE = HERE / "problems/depthwise.py"
RIGHT = DEPTHWISE.read_text().replace("class Model", "class ModelNew")


@pytest.fixture
def verify(capfd):
    def run(candidate, *options, problem=DEPTHWISE):
        files = [str(candidate), "--reference", str(problem)]
        status = main(["verify", *files, "--device=cpu", "--cases=10", *map(str, options)])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def write(tmp_path):
    def write(source, name="candidate.py"):
        (tmp_path / name).write_text(source)
        return tmp_path / name

    return write


def in_forward(statement):
    return RIGHT.replace(
        "        return self.conv", f"        {statement}\n        return self.conv"
    )


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_json_survives_printing_and_nothing_is_left_behind(verify, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("", "neighbour.py")
    noisy = write("import os, neighbour\nos.write(1, b'\\xff{')\n" + in_forward("print('}')"))
    problem = write("print('problem')\n" + DEPTHWISE.read_text(), "problem.py")
    status, out, _ = verify(noisy, "--format=json", problem=problem)
    assert (status, json.loads(out)["passed"], json.loads(out)["cases_passed"]) == (0, True, 10)
    assert {it.name for it in tmp_path.iterdir()} == {"candidate.py", "neighbour.py", "problem.py"}


@pytest.mark.slow
def test_a_seed_decides_the_report(verify):
    wrong = HERE / "wrong/clamped_border.py"
    first, again, other = (verify(wrong, "--seed", seed)[:2] for seed in (5, 5, 6))
    assert first[0] == 1 and first == again
    assert first[1].replace("seed 5", "seed 6") != other[1]


def test_a_users_text_stays_text(verify, write, tmp_path):
    text = "<b>|*x*</b> ``` \\x1b[2J"
    candidate = write(in_forward(f"import sys; sys.exit('{text}')"), "a'\"\n``` <i>.py")
    status, out, _ = verify(candidate, "--format=markdown", "--script", tmp_path / "script.py")
    prose = re.sub(r"(?ms)^(`{4,})\w+\n.*?^\1$", "", out)
    assert status == 1 and "\x1b" not in out
    assert r"\<b\>\|\*x\*" in prose and not re.search(r"(?<!\\)[<`]", prose)
    with pytest.raises(Failure, match="SystemExit: <b>"):
        exec((tmp_path / "script.py").read_text(), {})


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("def (", "compile error", "SyntaxError"),
        ("import absent", "exception", "the import raised ModuleNotFoundError"),
        ("", "exception", "defines no nn.Module named ModelNew"),
        ("import os; os._exit(0)", "crash", "exited with status 0 during the import"),
        (in_forward("return x, x"), "wrong type", "returned tuple"),
        (in_forward("return self.conv(x).to_sparse()"), "wrong type", "not a dense tensor"),
        (in_forward("return self.conv(x.unsqueeze_(0)[0])"), "changed input", "shape of the input"),
        (in_forward("return vars(self)['_modules'].pop('conv')(x)"), "changed input", "removed"),
        (in_forward("torch.empty(2**60)"), "out of memory", "allocate"),
        (
            in_forward("raise RuntimeError('x') if x.shape[0] == 4 else RuntimeError('y')"),
            "refused own case",
            "RuntimeError: x",
        ),
        (
            in_forward("assert self.conv.stride == (1, 1), 'CUDA error: misaligned address'"),
            "CUDA error",
            "misaligned",
        ),
    ],
    ids=[
        "syntax",
        "import",
        "empty",
        "exit",
        "tuple",
        "sparse",
        "reshaped",
        "removed",
        "memory",
        "refusal",
        "fault",
    ],
)
def test_a_failure_names_its_cause(source, kind, cause, verify, write):
    status, out, _ = verify(write(source), "--format=json")
    (failure,) = json.loads(out)["failures"]
    assert (status, failure["kind"]) == (1, kind) and cause in failure["message"]


@pytest.mark.parametrize("statement", ["x = x.cuda()", "assert x.is_cuda"])
def test_a_candidate_that_needs_a_gpu_is_not_accused_without_one(statement, verify, write):
    status, out, err = verify(write(in_forward(statement)))
    assert (status, out) == (2, "") and "needs a CUDA GPU" in err


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("main.cpp:7:10: fatal error: cuda_runtime.h: No such file or directory", 2),
        ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", 2),
        ("cuda.cu(3): error: identifier 'cuda_sum' is undefined", 1),
        ("main.cpp:7:10: fatal error: mine.h: No such file or directory", 1),
    ],
)
def test_a_missing_toolkit_is_not_the_candidates_fault(output, expected, verify, write):
    status, _, err = verify(write(f'raise RuntimeError("Error building extension x: {output}")'))
    assert status == expected and ("needs the CUDA toolkit" in err) == (expected == 2)


def test_a_pass_on_the_cpu_says_that_a_gpu_kernel_was_not_checked(verify, write):
    status, out, _ = verify(write(f"SOURCE = '__global__ void f() {{}}'\n{RIGHT}"), "--cases=1")
    assert status == 0 and "a run on the CPU does not check" in out


def test_a_tensor_may_grow_into_its_guard(verify, write):
    source = in_forward("torch.empty(1).resize_(9).fill_(0); torch.empty(1).resize_as_(x).copy_(x)")
    assert verify(write(source), "--cases=1")[0] == 0


def test_a_report_survives_a_narrow_encoding(verify, write, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert verify(write(RIGHT, "\u00e9.py"), "--cases=1")[0] == 0
    assert rb"\xe9.py" in sys.stdout.buffer.getvalue()


def test_a_temporary_folder_too_deep_for_a_socket_is_named(verify, write, tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    status, _, err = verify(write(RIGHT))
    assert status == 2 and "set TMPDIR" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_says_so_and_cleans_up(number, verify, write, tmp_path):
    seen = tmp_path / "seen"
    source = (
        "import os, pathlib, time\n"
        f"pathlib.Path({str(seen)!r}).write_text(f'{{os.getpid()}} ' + os.readlink('/dev/fd/1'))\n"
        f"os.kill({os.getpid()}, {number:d})\n"
        "time.sleep(600)\n"
    )
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert verify(write(source)) == (130, "", "sepconv: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, earlier)
    pid, log = seen.read_text().split(" ", 1)
    assert has_ended(pid) and not Path(log).parent.exists()


def test_sums_in_float32_are_a_missing_ability_in_float64(verify, write):
    convolve = "torch.conv2d(x.float(), self.conv.weight.float(), groups=4).to(x.dtype)"
    status, out, _ = verify(write(RIGHT.replace("self.conv(x)", convolve)), "--cases=1")
    assert status == 0 and "float64: it is only as precise as sums in torch.float32" in out


def test_a_large_own_case_is_cut_on_the_cpu_and_says_so(verify, write):
    problem = write(DEPTHWISE.read_text().replace("4, 4, 48, 48", "4096, 4, 512, 512"), "large.py")
    status, out, _ = verify(write(RIGHT), "--cases=1", problem=problem)
    assert status == 0 and "(input 4096x4x512x512," in out and "was cut" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([DEPTHWISE], "needs --reference"),
        (["--reference", DEPTHWISE], "--reference needs a CANDIDATE.py"),
        (["--seed=-1"], "not an integer from 0"),
        ([DEPTHWISE, "--reference", DEPTHWISE, "--timeout=nan"], "not a positive number"),
        ([DEPTHWISE, "--reference", DEPTHWISE, "--script", DEPTHWISE], "would overwrite"),
        (["absent.py", "--reference", DEPTHWISE], "absent.py is not a file"),
        ([DEPTHWISE, "--reference", HERE / "right/narrow.py"], "defines no Model"),
        ([DEPTHWISE, "--reference", DEPTHWISE, "--device=cpu", "--bench"], "needs a CUDA GPU"),
    ],
)
def test_bad_usage_has_status_2(arguments, cause, capsys):
    try:
        status = main(["verify", *map(str, arguments)])
    except SystemExit as exit:
        status = exit.code
    assert status == 2 and cause in capsys.readouterr().err


def test_a_hung_build_is_killed_and_leaves_no_lock(verify, write, tmp_path, monkeypatch):
    compiler = write(
        f'#!/bin/sh\ncase "$*" in *main.cpp*) ;; *) exec c++ "$@";; esac\n'
        f"[ -e {tmp_path}/pid ] && echo 'main.cpp:1: error: second try' && exit 1\n"
        f"echo $$ > {tmp_path}/pid; exec sleep 600\n",
        "compiler",
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    candidate = write("from torch.utils.cpp_extension import load_inline\nload_inline('slow', '')")
    assert "Cause: a build took over 3 s" in verify(candidate, "--build-timeout=3")[1]
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert "Cause: main.cpp:1: error: second try" in verify(candidate, "--build-timeout=60")[1]


@pytest.mark.slow
def test_a_hung_child_does_not_outlive_a_killed_command(write, tmp_path, start_python):
    pid = tmp_path / "pid"
    hang = f"open({str(pid)!r}, 'w').write(str(os.getpid())); ctypes.PyDLL(None).sleep(600)"
    arguments = ["verify", str(write(f"import ctypes, os; {hang}")), "--reference", str(DEPTHWISE)]
    code = f"from sepconv.cli import main; main({arguments})"
    with start_python(code, TMPDIR=str(tmp_path.parent)) as command:
        wait_until(lambda: pid.exists() and pid.read_text())
        command.send_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(int(pid.read_text())))


def test_imports_leave_hypothesis_and_the_cuda_driver_alone(run_python):
    """A fork server that had started the driver would give children that cannot use the GPU."""
    run_python(
        "import sys, torch\n"
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None\n"
        "import sepconv.verify.candidates.serve\n"
        "assert 'torch.utils.cpp_extension' not in sys.modules\n"
        "import sepconv.cli\n"
        "assert 'hypothesis' not in sys.modules"
    )


@pytest.mark.slow
def test_the_sanitizers_report_is_read(write, tmp_path, monkeypatch):
    """A stand-in prints what compute-sanitizer does, once its program has ended."""
    said = tmp_path / "said"
    tool = f'#!/bin/sh\nwhile [ "$1" != "{sys.executable}" ]; do shift; done\n"$@"\ncat {said}\n'
    write(tool, "compute-sanitizer").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    candidate = write(in_forward("assert len(x) == 1, 'CUDA error: unspecified launch failure'"))
    said.write_text(
        "========= COMPUTE-SANITIZER\n"
        "========= Invalid __global__ read of size 4 bytes\n"
        "=========     at depthwise(const float *)+0x1a0\n"
        "=========     Address 0x7f3a5c000004 is out of bounds\n"
    )
    with SanitizedWorker(Setup(candidate, DEPTHWISE, "cpu"), Limits()) as worker:
        assert isinstance(worker.run(Trial((1, 4, 5, 5), check="sanitize")), Passed)
        failure = worker.run(Trial((2, 4, 5, 5), check="sanitize"))
        assert failure.kind == "out-of-bounds read" and "at depthwise" in failure.message
        assert "Address 0x... is" in failure.details

        worker._log.write_text("========= Error: Device not supported.\n")
        with pytest.raises(CannotVerify, match="Device not supported"):
            worker.finish()
        worker._log.write_text("========= ERROR SUMMARY: 0 errors\n")
        assert worker.finish() is None


@pytest.fixture
def one_type(monkeypatch):
    """The whole table takes about a hundred builds."""
    monkeypatch.setattr(installed, "_TYPES", (torch.float32,))
    monkeypatch.setattr(installed, "_LAYOUTS", ("nchw",))


def test_the_table_shows_siblings_and_refusals(one_type, capsys):
    status = main(["verify", "--variant", "tensorcore", "--cases=1", "--device=cpu"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert status == 0
    assert ["tensorcore", "depthwise", "none", "refused"] in rows
    assert ["tensorcore", "pointwise", "fused", "pass"] in rows
    assert any("float16," in row and row[0] == "refused:" for row in rows if row)


def test_the_table_counts_neither_hand_overs_nor_wrong_answers(one_type, capsys, monkeypatch):
    check_case = installed.check_case

    def check(case, variant, device):
        if case.operator == "pointwise":
            raise AssertionError("3 of 9 elements are wrong")
        return check_case(replace(case, data="normal"), "torch", device)

    monkeypatch.setattr(installed, "check_case", check)
    monkeypatch.setattr(installed, "_build", lambda plans, device: None)
    assert main(["verify", "--variant=naive", "--device=cpu", "--format=json"]) == 1
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert [(it["status"], it["passed"], it["ran"]) for it in cells] == [
        ("PyTorch", 0, []),
        ("FAIL", 0, []),
        ("PyTorch", 0, []),
    ]


@pytest.mark.gpu
def test_the_table_passes_on_the_gpu(capsys):
    assert main(["verify", "--variant", "register", "--cases=2", "--format=json"]) == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert {it["status"] for it in cells if it["dtype"] != "float64"} == {"pass"}
