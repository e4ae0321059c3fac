"""`breakpoint()` and the post-mortem prompt, on real ranks."""

import os
import signal
import sys
import threading
import time

import pexpect
import pytest

from allranks.cluster import post_mortem
from allranks.cluster.job import Job
from allranks.cluster.output.screens import Terminal
from allranks.errors import AllranksError
from allranks.protocol.checks import Checks
from tests.ranks import ALLRANKS, allranks, eventually, printers, sample

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]


class Person(Terminal):
    """Types these lines at the prompt. A function among them is called instead, and gives the line."""

    def __init__(self, *lines):
        super().__init__()
        self.lines, self.prompts, self.answers = list(lines), [], [""]

    def say(self, text):
        self.answers[-1] += text

    def ask(self, prompt):
        assert self.lines, f"one prompt too many, after {self.answers}"
        self.prompts.append(prompt)
        self.answers.append("")
        line = self.lines.pop(0)
        return line() if callable(line) else line


def session(ranks, source, *lines, **options):
    person = Person(*lines)
    members = options.pop("ranks", None)
    ranks.session.start_cell(Job(source, f"cell[{ranks.session.number + 1}]", Checks(**options), members), person)
    person.report = ranks.session.finish()
    assert person.lines == [], person.answers
    return person


def press_interrupt():
    raise KeyboardInterrupt


def test_replies_fold_and_the_ranks_walk_their_stacks_together(ranks):
    source = (
        "def inner(v):\n    breakpoint()\n    pass\n    return v + 1\ndef outer(w):\n    return inner(w * 2)\n"
        "done = outer(rank // 2)"
    )
    lines = ["p v", "p np.eye(2) * v", "where", "up", "p w", "down", "list", "v = 10", "continue"]
    person = session(ranks, source, *lines)
    _, value, matrix, where, up, outer, down, listing, *_ = person.answers
    assert set(person.prompts) == {"(Pdb ranks 0-2) "}
    assert value == "[ranks 0-1] 0\n[rank 2] 2\n"
    assert [line.split("]")[0] for line in matrix.splitlines()] == ["[ranks 0-1"] * 2 + ["[rank 2"] * 2
    assert [line.rpartition(")")[0].rpartition(")")[2] for line in where.splitlines()[::2]] == [
        "<module>(",
        "outer(",
        "inner(",
    ]
    assert "-> return inner(w * 2)" in up
    assert outer == "[ranks 0-1] 0\n[rank 2] 1\n"
    assert "inner()" in down
    assert "[ranks 0-2]   5  \tdef outer(w):" in listing
    assert (person.report.cause, ranks.pull("done")) == ("none", 11)


def test_stepping_stays_in_the_users_code_and_goes_through_collectives(ranks):
    source = "def total(a):\n    return float(a.sum())\nbreakpoint()\npass\ny = total(x)\nz = 1\n"
    person = session(ranks, source, "until 5", "step", "next", "step", "next", "p y", "next", "next")
    assert "--Call--" in person.answers[2]
    assert "total()->12.0" in person.answers[4]
    assert person.answers[6] == "[ranks 0-2] 12.0\n"
    assert person.report.cause == "none"
    ranks.healthy("import sys\nassert sys.gettrace() is None")


def test_peers_of_a_paused_rank_get_no_timeout(ranks):
    def think():
        time.sleep(2.5)
        return "continue"

    source = "for step in range(8):\n    y = float(x.sum())\n    if (rank, step) == (1, 3):\n        breakpoint()"
    source += "\n        time.sleep(0.5)"
    person = session(ranks, source, think, timeout=2)
    assert person.prompts == ["(Pdb rank 1) "]
    assert "ranks 0,2 wait for rank 1 in all-reduce f32[]" in person.answers[0]
    assert (person.report.cause, ranks.pull("y")) == ("none", 12)
    assert person.report.delays["seconds"].sum() < 2.5, "time at the prompt is no slowness"


def test_a_collective_runs_only_if_all_its_members_launch_the_same(ranks):
    lines = ["p float(x.max())", "ranks 0,2", "p float(x.min())", "ranks 1,5", "ranks all"]
    lines += ["p float(x.min() if rank else x.max())", "p rank and float(x.min())", "continue"]
    person = session(ranks, "breakpoint()\ny = float(x.min())", *lines)
    _, everyone, _, some, unknown, _, different, conditional, _ = person.answers
    assert everyone == "[ranks 0-2] 3.0\n"
    assert person.prompts[2] == "(Pdb ranks 0,2) "
    assert "Refused: this needs a collective of ranks 0-2, and rank 1 does not take part" in some
    assert unknown == "*** rank 5 is not paused. Choose from ranks 0-2.\n"
    assert "they would launch different ones" in different
    assert "rank 0 does not take part" in conditional
    assert (person.report.cause, ranks.pull("y")) == ("none", 1)


def test_an_assignment_outlasts_collectives_and_walks_on_the_stack(ranks):
    source = (
        "def inner(v, lr):\n    breakpoint()\n    pass\n    return lr, v.shape\n"
        "def outer(scale):\n    return *inner(x, 1), scale\ny = outer(1)"
    )
    lines = ["lr = 100", "p float(v.sum())", "ranks 1", "p float(v.max())", "ranks all", "p lr"]
    lines += ["lr += 1; total = float(v.min())", "p total", "up", "scale = 7", "p float(x.prod())", "continue"]
    person = session(ranks, source, *lines)
    assert (person.answers[6], person.answers[8]) == ("[ranks 0-2] 100\n", "[ranks 0-2] 1.0\n")
    assert ranks.pull("y") == (101, (6,), 7)


def test_what_one_rank_compiles_at_the_prompt_does_not_set_it_apart(ranks):
    source = "f = jax.jit(lambda a: jnp.cos(a).prod())\nif rank == 0:\n    breakpoint()\n    pass\ny = float(f(x))"
    person = session(ranks, source, "p f(x)", "p jnp.cos(x).shape", "continue")
    assert "Refused" in person.answers[1]
    assert (person.report.cause, person.report.notes) == ("none", [])


def test_a_rank_that_steps_ahead_waits_for_those_that_stay(ranks):
    lines = ["until 3", "ranks 0", "next", "p rank", "next", "p y", "ranks 1", "continue", "continue"]
    person = session(ranks, "breakpoint()\npass\ny = float(x.sum())\npass", *lines)
    assert "rank 0 waits for ranks 1-2" in person.answers[3]
    assert person.answers[4] == "[rank 1] 1\n[rank 2] 2\n"
    assert person.answers[6] == "[ranks 0-2] 12.0\n"
    assert person.prompts[-1] == "(Pdb ranks 0,2) "
    assert person.report.cause == "none"


@pytest.mark.exhaustive
def test_a_step_that_waits_unseen_for_a_paused_rank_gives_the_prompt_back(ranks, tmp_path):
    gate = str(tmp_path / "gate")
    source = f"def meet():\n    while rank and not os.path.exists({gate!r}): time.sleep(0.01)\n"
    source += f"breakpoint()\npass\nmeet()\nos.makedirs({gate!r}, exist_ok=True)"
    person = session(ranks, source, "until 5", "next", "continue", "continue")
    assert "ranks 1-2 are still running the last step" in person.answers[2]
    assert person.report.cause == "none"


def test_a_rank_that_is_stopped_in_a_step_keeps_its_frames(ranks):
    person = session(ranks, "if rank == 0:\n    breakpoint()\n    pass\n    x.max()\nx.sum()", "until 4", "next")
    assert (person.report.cause, "end of the cell" in str(person.report)) == ("absent", False)
    post_mortem.debug(ranks.session, person := Person(), [])
    assert "[rank 0] -> x.max()" in person.answers[0]
    ranks.healthy("pass", ranks=[0])
    with pytest.raises(AllranksError, match="No free rank holds a failure"):
        post_mortem.debug(ranks.session, Person(), [])


def test_a_divergence_after_the_prompt_gets_its_verdict(ranks):
    person = session(ranks, "breakpoint()\nif rank == 2: x.max()\nx.sum()", "continue")
    assert (person.report.cause, person.report.culprits) == ("absent", [2])


@pytest.mark.parametrize("way_out", sample(["quit", press_interrupt], "quit"))
def test_leaving_stops_the_cell_blames_nobody_and_keeps_the_ranks(ranks, way_out):
    def think():
        time.sleep(1.2)
        return "p 1"

    source = "for i in range(3):\n    try:\n        if rank == 0: breakpoint()\n    except Exception: pass\n    x.sum()"
    person = session(ranks, source, think, way_out)
    assert (person.report.cause, ranks.session.interrupted, ranks.pull("i")) == ("none", True, 0)
    assert ranks.session.was_quit == (way_out == "quit")
    ranks.healthy("x.sum()")


@pytest.mark.parametrize("is_nested", sample([False, True], False))
def test_interrupt_frees_a_slow_command_after_or_inside_debug(ranks, tmp_path, is_nested):
    began = tmp_path / "began"

    def interrupt():
        eventually(began.exists)
        ranks.session.interrupt()

    threading.Thread(target=interrupt, daemon=True).start()
    source = f"def slow():\n    open({str(began)!r}, 'w').close()\n    time.sleep(600)\n"
    source += "if rank == 0:\n    breakpoint()\n    pass"
    lines = ["debug slow()", "continue"] if is_nested else ["debug 1 / 0", "continue", "slow()"]
    person = session(ranks, source, *lines)
    assert "ENTERING RECURSIVE DEBUGGER" in person.answers[1]
    assert is_nested or "ZeroDivisionError" in person.answers[2]
    assert ranks.session.trouble() == ""
    ranks.healthy("x.sum()")


def test_commands_that_cannot_work_leave_the_program_alone(ranks):
    lines = ["restart", "interact", "p 1 / 0", "p breakpoint()", "break 3", "continue", "continue"]
    person = session(ranks, "import pdb; pdb.set_trace()\npass\ny = 1", *lines)
    assert all("***" in answer for answer in person.answers[1:4])
    assert "-> y = 1" in person.answers[6]
    assert person.report.cause == "none"


def test_without_input_the_cell_says_so_once_and_goes_on(ranks, capsys):
    report = ranks.healthy("for i in range(50):\n    breakpoint()\n    x.sum()")
    assert capsys.readouterr().out.count("no standard input") == 1
    assert "50 collectives" in report.summary


def test_other_threads_cannot_pause(ranks, capsys):
    session(ranks, "thread = threading.Thread(target=lambda: breakpoint())\nthread.start()\nthread.join()")
    assert "only the main thread can pause" in capsys.readouterr().err


def test_the_post_mortem_opens_where_each_rank_was_refused(ranks):
    source = "def f(a, kind):\n    return a.max() if kind else a.sum()\nf(x, rank == 2)"
    assert ranks.run(source).cause == "mismatch"
    for _ in range(2):
        person = Person("p kind", "where", "p float(a.min())", "ranks 2", "p a.sum()", "quit")
        post_mortem.debug(ranks.session, person, None)
        assert person.answers[1] == "[ranks 0-1] False\n[rank 2] True\n"
        assert person.answers[2].count("\n") == 4
        assert person.answers[3] == "[ranks 0-2] 1.0\n"
        assert "Refused" in person.answers[5]
    ranks.healthy("x.min(), x.sum()")
    with pytest.raises(AllranksError, match="No free rank holds a failure"):
        post_mortem.debug(ranks.session, Person(), None)


def test_commands_for_the_post_mortem_ask_nothing(ranks):
    ranks.run("def f(n):\n    return 1 / n\nf(rank)")
    person = Person()
    post_mortem.debug(ranks.session, person, ["p n", "up"])
    assert "(Pdb rank 0) p n\n[rank 0] 0\n(Pdb rank 0) up\n" in person.answers[0]
    assert ranks.session.ranks.free == [0, 1, 2]


@pytest.mark.spoils_cluster
def test_a_death_at_the_prompt_is_a_crash_and_the_others_still_answer(ranks):
    def kill():
        os.kill(ranks.session.ranks.surveys[1].pid, signal.SIGKILL)
        eventually(lambda: ranks.session.ranks.agents.dead)
        return "p rank"

    person = session(ranks, "breakpoint()\nx.sum()", kill)
    assert (person.report.cause, person.report.culprits) == ("crash", [1])
    assert ranks.pull("rank") == {0: 0, 2: 2}


@pytest.mark.exhaustive
def test_a_terminal_has_line_editing_and_history(tmp_path):
    (tmp_path / "paused.py").write_text("breakpoint()\npass\n")
    arguments = ["run", str(tmp_path / "paused.py"), "-n", "1", "--runtime", "mpi"]
    up, left = "\x1b[A", "\x1b[D"
    with pexpect.spawn(ALLRANKS, arguments, env=os.environ | {"TERM": "xterm"}, timeout=100) as terminal:
        for typed, answer in [("p 6 * 7", "42"), (f"{up}{left}1", "102")]:
            terminal.expect_exact("(Pdb rank 0) ")
            terminal.sendline(typed)
            terminal.expect_exact(f"[rank 0] {answer}")
        terminal.expect_exact("(Pdb rank 0) ")
        terminal.sendline("continue")
        terminal.expect(pexpect.EOF)


@pytest.mark.cluster(2, "mpi")
def test_mpi_collectives_run_or_are_refused_likewise(ranks):
    lines = ["p comm.allreduce(rank + 1)", "comm.Allreduce(np.ones(2), out); out.tolist()", "p comm.bcast(1, rank)"]
    lines += ["p comm.recv()", "ranks 1", "p comm.allreduce(1)", "ranks all", "continue"]
    person = session(ranks, "out = np.zeros(2)\nbreakpoint()\ny = comm.allreduce(rank)", *lines)
    assert person.answers[1:3] == ["[ranks 0-1] 3\n", "[ranks 0-1] [2.0, 2.0]\n"]
    assert all("Refused" in person.answers[index] for index in (3, 4, 6))
    assert (person.report.cause, ranks.pull("y")) == ("none", 1)

    source = "r = comm.Irecv(out, 1 - rank)\nbreakpoint()\ncomm.Send(np.ones(2), 1 - rank)\nr.Wait()"
    assert session(ranks, source, "p r.Wait()", "continue").report.cause == "none"

    assert ranks.run("comm.bcast(1) if rank else comm.allreduce(1)").findings
    person = Person("p comm.allgather(rank)", "continue")
    post_mortem.debug(ranks.session, person, None)
    assert person.answers[1] == "[ranks 0-1] [0, 1]\n"
    ranks.healthy("assert comm.allreduce(1) == 2")


@pytest.mark.cluster(2, "mpi")
def test_mpi4jax_programs_go_on_under_the_prompt(ranks):
    source = (
        "import jax, jax.numpy as jnp, mpi4jax\nf = jax.jit(lambda a: mpi4jax.allreduce(a, MPI.SUM))\n"
        "y = f(jnp.ones(2))\nbreakpoint()\nz = float(f(y)[0])"
    )
    person = session(ranks, source, "p float(y[0]), float(f(y)[0])", "ranks 0", "p f(y)", "ranks all", "continue")
    assert person.answers[1] == "[ranks 0-1] (2.0, 4.0)\n"
    assert "Refused" in person.answers[3]
    assert (person.report.cause, ranks.pull("z")) == ("none", 4)


def test_the_prompt_of_a_script_reads_standard_input(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import jax\nrank = jax.process_index()\nfor i in range(3):\n    breakpoint()\nprint('end', i)\n")
    result = allranks("run", script, input="p rank, i\ncontinue\np i\n")
    assert "(Pdb ranks 0-1) p rank, i\n[rank 0] (0, 0)\n[rank 1] (1, 0)\n" in result.stdout
    assert "(Pdb ranks 0-1) p i\n[ranks 0-1] 1\n" in result.stdout
    assert "no standard input" in result.stdout
    assert (result.returncode, printers(result.stdout, "end 2")) == (0, [0, 1])


def test_terminal_ipython_has_the_prompt_and_tab(tmp_path):
    env = os.environ | {"IPYTHONDIR": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "IPython", "--colors=nocolor", "--ext=allranks"]
    with pexpect.spawn(sys.executable, arguments, env=env, timeout=100, encoding="utf-8") as terminal:
        for seen, typed in [
            ("In [1]", "%ranks auto on\r"),
            ("In [2]", "import jax; only_on_ranks = jax.process_index(); breakpoint(); 1\r"),
            ("(Pdb ranks 0-1) ", "p only_on_ranks\r"),
            ("[rank 1] 1", "\x03"),
            ("The cell was interrupted", ""),
            ("In [3]", "%ranks pull only_on\t"),
            ("_ranks", "\r"),
            ("{0: 0, 1: 1}", "exit\r"),
        ]:
            terminal.expect_exact(seen)
            terminal.send(typed)
        terminal.expect(pexpect.EOF)
