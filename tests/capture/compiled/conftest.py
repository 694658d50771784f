import pytest
import torch
from torch._inductor import config

#: With cold caches, probing the CPU's vector units and precompiling headers take half a minute.
QUICK = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}


@pytest.fixture
def inductor(clock):
    known = config.get_config_copy()
    torch.compiler.reset()
    with config.patch({name: value for name, value in QUICK.items() if name in known}):
        yield
    torch.compiler.reset()
