"""The compiled kernels in processes that are set up in other ways."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.helpers import run_python

PROPERTIES = """
    import torch
    from tests.kernels.test_chain import check_backend, cpu
    from tests.kernels.test_regroup import check_regroup
    from tests.kernels.test_layer_norm import check_layer_norm
    from tests.kernels.test_bytecode import check_random_program
    from tnlib import rpn
    from tnlib.models import BornMachine, MPSLayer

    torch.set_num_threads(1)
    tables = cpu._tables
    cpu._tables = lambda *given: (*tables(*given)[:-1], True)  # Compile only the general kernel.
    for seed in range(30):
        batch = [1, 7, 16, 33, 130][seed % 5]
        check_backend(cpu, seed, batch, torch.float32)
        check_regroup(1 + seed, 1 + seed * 7 % 37, 1 + seed * 11 % 50, 1 + seed % 3, batch, torch.float32)
        check_random_program(seed, batch, torch.float32)
    for expansion in (rpn.BSplineExpansion(t=20), rpn.GaussianRBFExpansion(), rpn.HermiteExpansion()):
        expansion(torch.randn(5, 9, requires_grad=True) * 3).sum().backward()
    check_regroup(5, 70, 33, 2, 18, torch.float32)
    check_layer_norm((2, 3, 9), ((0,), (2, 1, 2)), 5)
    BornMachine(40, 2, 3)(torch.ones(17, 40)).sum().backward()
    MPSLayer(21, 2, 3, 5)(torch.ones(17, 20, 2)).sum().backward()
"""


def test_kernels_stay_in_bounds_on_other_processors(tmp_path):
    def check(target):
        settings = {"NUMBA_CPU_NAME": target, "NUMBA_CPU_FEATURES": "", "NUMBA_BOUNDSCHECK": "1"}
        return run_python(PROPERTIES, NUMBA_CACHE_DIR=str(tmp_path / target), **settings).returncode

    has_avx2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(check, ["generic", *["haswell"] * has_avx2])) == {0}


def test_threads_forks_and_denormals_are_left_as_they_were():
    run_python(
        """
        import sys, torch, tnlib as tn

        assert not {"numba", "sklearn", "matplotlib", "torchvision", "torch._dynamo"} & set(sys.modules)
        chain, x = tn.models.MPSLayer(193, 3, 10, 10), torch.rand(256, 192, 3)
        tree = tn.models.Tree([64, 16, 4, 1], [[3, 3, 3, 4], *[[4] * 5] * 3])

        def model(x):
            return torch.cat([chain(x), tree(x)], 1)

        for count in (1, 3, 2):
            torch.set_num_threads(count)
            model(x).sum().backward()
            assert torch.get_num_threads() == count
        assert torch.tensor(1e-30) * 1e-10 > 0

        def collate(rows):
            return model(x).detach()

        if sys.platform == "linux":
            options = {"num_workers": 2, "timeout": 60, "multiprocessing_context": "fork"}
            for output in torch.utils.data.DataLoader(range(2), collate_fn=collate, **options):
                torch.testing.assert_close(output, model(x))
        """,
        NUMBA_NUM_THREADS="4",
    )
