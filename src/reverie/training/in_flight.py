"""The step that an agent had decided on when an environment hung, so that a resumed run takes that very step."""

import numpy as np

from reverie.agents.actor import Decision
from reverie.agents.protocol import Agent
from reverie.agents.stock import StockAgent
from reverie.core.state import State


def capture_decision(agent: Agent) -> State | None:
    """What the agent holds between `act` and `observe`, or None if that is not known of this agent."""
    if not isinstance(agent, StockAgent):
        return None
    decision = agent.decision
    notes = {name: np.asarray(note) for name, note in decision.notes.items()}
    return {"inputs": dict(decision.inputs), "action": decision.action, "notes": notes}


def restore_decision(agent: Agent, saved: State) -> np.ndarray:
    """Puts the agent between `act` and `observe` again, and returns the actions that it had chosen."""
    assert isinstance(agent, StockAgent)
    agent.decision = Decision(saved["inputs"], saved["action"], saved["notes"])
    agent.actor.carried.inputs = saved["inputs"]
    return saved["action"]
