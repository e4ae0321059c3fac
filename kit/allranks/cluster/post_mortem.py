"""`%ranks debug`: the prompt, in the frames where the last cell failed or was refused."""

from __future__ import annotations

from concurrent.futures import wait

from allranks.cluster.output.screens import Screen
from allranks.cluster.session import Session
from allranks.cluster.supervisor.debuggers import Debuggers
from allranks.cluster.supervisor.prompt import Prompt, Quit
from allranks.cluster.variables.asking import free_ranks
from allranks.errors import AllranksError
from allranks.protocol.agent import ClosePrompt, Interrupt, Sync
from allranks.protocol.engine import HasFailed, PostMortem


def debug(session: Session, screen: Screen, commands: list[str] | None) -> None:
    """Serve the prompt on `screen` until the user leaves it. With `commands`, run those and leave."""
    ranks = session.ranks
    session.require_no_cell()
    answers = ranks.call(HasFailed(session.number), free_ranks(ranks))
    failed = [rank for rank, has_failed in answers.items() if has_failed]
    if not failed:
        stuck = session.trouble()
        raise AllranksError(
            f"No free rank holds a failure of the last cell. {stuck or 'To pause a cell, put breakpoint() in it.'}"
        )
    session.show_output_on(screen)
    futures = ranks.begin(PostMortem(), failed)
    debuggers = Debuggers(ranks, session.number, futures)
    debuggers.expect(failed)
    try:
        Prompt(debuggers, screen, session.flush_output, commands).run(lambda: False)
    except EOFError:
        screen.say("There is no standard input, so the prompt is left. `%ranks debug -c COMMAND` needs none.\n")
    except (Quit, KeyboardInterrupt):
        pass
    finally:
        ranks.agents.order(failed, ClosePrompt(stops_cell=True))
        if wait(futures.values(), timeout=0.5).not_done:  # a command still runs
            ranks.agents.order(debuggers.unfinished, Interrupt())
            wait([futures[rank] for rank in debuggers.unfinished], timeout=2)
        ranks.agents.order(failed, Sync())
        session.stop_showing_output()
