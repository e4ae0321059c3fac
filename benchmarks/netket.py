"""A whole NetKet run, with its compilations."""

from contextlib import closing

from benchmarks.jobs import Plain, Traced, variants
from benchmarks.measuring import interleave, report

WORKLOAD = """
import time, jax, netket as nk

def vmc():
    jax.clear_caches()
    began = time.perf_counter()
    spins = nk.hilbert.Spin(0.5, N=10)
    energy = nk.operator.IsingJax(spins, nk.graph.Chain(10), h=1.0)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=16)
    state = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=512, seed=0, sampler_seed=1)
    driver = nk.driver.VMC(energy, nk.optimizer.Sgd(0.02), variational_state=state)
    driver.run(100, show_progress=False)
    jax.block_until_ready(state.parameters)
    return time.perf_counter() - began

vmc()
"""


def main():
    with closing(Plain(WORKLOAD)) as plain, closing(Traced(WORKLOAD)) as traced:
        report("100 VMC steps", interleave(variants(plain, traced, "vmc()"), 3))
