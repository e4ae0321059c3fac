"""A fault of the kit itself, or of the notebook's stdout, costs no rank."""

import pytest

from allranks.cluster.monitor import supervisor


@pytest.mark.parametrize(
    ("runtime", "collective"), [("jax", "float(x.sum())"), ("mpi", "comm.Allreduce(np.ones(1), np.ones(1))")]
)
def test_when_the_supervisor_raises_the_ranks_are_stopped_and_run_the_next_cell(pool, monkeypatch, runtime, collective):
    def broken(*_):
        raise ZeroDivisionError

    ranks = pool.get(2, runtime)
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "diagnose", broken)
        with pytest.raises(ZeroDivisionError):
            ranks.run(f"kept = 5\nif rank == 0:\n    time.sleep(600)\n{collective}")
    session = ranks.session
    assert session.ranks.agents.cell(session.number).cut
    assert session.ranks.free == [0, 1]
    ranks.healthy(f"{collective}\nassert kept == 5")
