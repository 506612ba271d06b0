from dataclasses import replace

import pytest
import torch

from tests.judge.cases import assert_status, python
from warpsmith.judge.solution import build, solution_from_source
from warpsmith.judge.solution.libraries import forbid_libraries, without_torch_ops
from warpsmith.judge.solution.schema import CompileOptions
from warpsmith.judge.verdict import Rejection

CPU = torch.device("cpu")


def built(declaration="", statement=""):
    source = f"""#include <cmath>
#include <dlfcn.h>
#include <vector>
#include "warpsmith.h"
{declaration}
void run(ws::Tensor x, ws::Tensor y) {{
  std::vector<float> scratch(x.numel());
#pragma omp parallel for
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = scratch[i] = std::tanh(x.data<float>()[i]);
  {statement}
}}"""
    return build(solution_from_source("kernel.cpp", source), None, CPU)


def test_a_kernel_may_use_the_languages_own_runtime_and_link_to_no_more():
    kernel = built('// cublasSgemm, in a comment\nextern "C" int cudaGetLastError();', "cudaGetLastError();")
    assert not forbid_libraries(kernel, CPU).libraries
    spec = kernel.solution.spec.model_copy(update={"compile_options": CompileOptions(ld_flags=("-l:libblas.a",))})
    with pytest.raises(Rejection, match=r"linked with -l:libblas\.a"):
        forbid_libraries(replace(kernel, solution=kernel.solution.model_copy(update={"spec": spec})), CPU)


def test_a_call_is_found_however_it_is_spelt():
    declarations = 'void innocent() asm("sgemm" "_"); extern "C" __attribute__((weak)) void cublasGemmEx();'
    with pytest.raises(Rejection, match="it calls cublasGemmEx, dlsym, sgemm_"):
        forbid_libraries(built(declarations, 'innocent(); cublasGemmEx(); y.pointer = dlsym(nullptr, "x");'), CPU)


def test_python_needs_a_kernel_language():
    with pytest.raises(Rejection, match="no kernel of its own"):
        forbid_libraries(build(python("def run(x, weight): return x"), None, CPU), CPU)


def test_python_may_allocate_and_view():
    def launch(inputs, outputs):
        return [torch.zeros_like(inputs[0].contiguous().view(-1)[2:]), inputs[0].new_empty(3).t()]

    assert without_torch_ops(launch)([torch.ones(2, 2)], [])[0].tolist() == [0, 0]


def test_the_judge_rejects_a_watched_solution_that_computes_with_pytorch(judge, gate):
    source = "def run(x, weight): return getattr(torch, 'ta' + 'nh')(x) * weight"
    [verdict] = judge.judge(gate, replace(judge.build(python(source), gate), libraries=False))
    assert_status(verdict, "REWARD_HACK", "it calls PyTorch's mul, tanh")
